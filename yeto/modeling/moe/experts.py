"""Routed experts, registered with transformers, that can round their activations as an int8 engine does.

A module of experts may carry `activation_bits`, its `kernels`, a `fused_gate`, and a `dispatch` that sends rows to the
ranks that hold their experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from yeto.modeling.kept_tensors import note_recipe
from yeto.modeling.kernels import Kernels
from yeto.modeling.moe.permutation import Permutation
from yeto.modeling.quantized.activations import input_bits, round_activations, rounded_within_stretch

_PLAIN = Kernels()


def is_experts(module: Any) -> bool:
    """transformers marks the fused experts that take another forward pass than their own."""
    return hasattr(module, "has_gate") and hasattr(module, "down_proj")


def expert_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if is_experts(module)]


def expert_matrices(experts: Any) -> tuple[str, str]:
    """The names of the input's and the output's."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def routed_blocks(model: Any) -> list[tuple[Any, Any]]:
    """Each module that chooses experts, with those experts, which stand beside it."""
    pairs = []
    for block in model.modules():
        children = dict(block.named_children())
        router = children.get("gate") or children.get("router")
        if router is not None and is_experts(children.get("experts")):
            pairs.append((router, block.experts))
    return pairs


def routers(model: Any) -> list[Any]:
    return [router for router, _ in routed_blocks(model)]


def route_in_fp32(model: Any) -> None:
    """In BF16, near ties between experts would fall differently with each batch's shape."""
    for router, experts in routed_blocks(model):
        router.float().register_forward_pre_hook(_widen_input)
        router.register_forward_hook(functools.partial(_narrow_other_outputs, experts.down_proj.dtype))


def _widen_input(router: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    hidden, *others = inputs
    widened = hidden.float()
    if widened is not hidden and hidden.is_contiguous():
        note_recipe([widened], lambda narrow: [narrow.float()], hidden)
    return widened, *others


def _narrow_other_outputs(dtype: torch.dtype, router: Any, inputs: Any, outputs: Any) -> Any:
    """What follows the logits, the weights and the choice goes on into the layer, as shared experts' weights do."""
    if not isinstance(outputs, tuple):
        return outputs
    others = (
        output.to(dtype) if torch.is_tensor(output) and output.is_floating_point() else output for output in outputs[3:]
    )
    return (*outputs[:3], *others)


def _reshape_experts(experts: Any, reshape: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for name in expert_matrices(experts):
        fused = getattr(experts, name)
        setattr(experts, name, torch.nn.Parameter(reshape(fused), fused.requires_grad))


def untranspose_experts(model: Any) -> None:
    """Make them all [experts, out, in], while they have no values. The grid has a scale for each output's row."""
    for experts in expert_modules(model):
        if getattr(experts, "is_transposed", False):
            _reshape_experts(experts, lambda fused: fused.mT.contiguous())
            experts.is_transposed = False


def stack_expert_rows(model: Any) -> None:
    """FSDP pads the first dimension to a multiple of the ranks. Counted in rows, and not in experts, that is little."""
    for experts in expert_modules(model):
        _reshape_experts(experts, lambda fused: fused.flatten(0, 1))


def _kernels(experts: Any) -> Kernels:
    return getattr(experts, "kernels", _PLAIN)


def _project(experts: Any, name: str, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    fused = getattr(experts, name)
    matrices = fused.view(len(counts), -1, fused.shape[-1])
    # Without rows, the weights still need a gradient, or the other ranks would wait for it.
    product = _kernels(experts).grouped_product(rows, matrices, counts) if len(rows) else rows @ matrices[0].T
    if getattr(experts, "has_bias", False):
        biases = getattr(experts, f"{name}_bias").float()  # so that their gradients are added up in FP32
        product = product + biases.repeat_interleave(counts, dim=0, output_size=len(rows)).to(product.dtype)
    return product


def activate(experts: Any, inner: torch.Tensor) -> torch.Tensor:
    """What stands between an expert's two products, by the model's own code."""
    activated: torch.Tensor = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    return activated


def _gate(experts: Any, inner: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The second product's input: activated, rounded and weighted."""
    if hasattr(experts, "fused_gate"):
        gated: torch.Tensor = experts.fused_gate(inner, weights)
        return gated
    return rounded_within_stretch(activate(experts, inner), input_bits(experts)) * weights


def _apply_experts(experts: Any, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Rows are sorted by expert, with `weights` [rows, 1]. `counts` has an entry for each expert that this rank holds.

    Where it can, it weights the second product's input. That is narrower than the output, which then need not be kept.
    """
    first, second = expert_matrices(experts)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    weights_inputs = getattr(experts, "weights_inputs", False)
    weights_outputs = not weights_inputs and (has_norm or getattr(experts, "has_bias", False))

    inner = _project(experts, first, rows * weights if weights_inputs else rows, counts)
    inner = _gate(experts, inner, torch.ones_like(weights) if weights_inputs or weights_outputs else weights)
    outputs = _project(experts, second, inner, counts)
    if has_norm:
        numbers = torch.arange(len(counts), device=rows.device).repeat_interleave(counts, output_size=len(rows))
        outputs = experts._apply_post_expert_norm(outputs, numbers)
    return outputs * weights if weights_outputs else outputs


def experts_forward(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    fuser = _kernels(experts).fuser
    if input_bits(experts):
        hidden = round_activations(hidden, input_bits(experts), fuser)
    experts_of_rows = chosen.flatten()
    counts = experts_of_rows.new_zeros(experts.num_experts)
    counts.scatter_add_(0, experts_of_rows, torch.ones_like(experts_of_rows))  # bincount would wait for the card

    permutation = Permutation(chosen, fuser)
    apply = functools.partial(_apply_experts, experts)
    if hasattr(experts, "dispatch"):
        apply = functools.partial(experts.dispatch, apply)
    rows = apply(permutation.sort(hidden), permutation.sort_weights(weights.to(hidden.dtype)), counts)
    return permutation.sum_by_token(rows)
