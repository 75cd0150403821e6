"""Routed experts, registered with transformers, that can round their activations as an int8 engine does.

A module of experts may carry `rounds_activations`, a `grouped_product`, and a `dispatch` that sends rows to the ranks
that hold their experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from yeto.modeling.grid import round_activations
from yeto.modeling.kernels.grouped import plain_grouped_product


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
        router.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
        router.register_forward_hook(functools.partial(_narrow_other_outputs, experts.down_proj.dtype))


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


class Permutation:
    """The order that sorts rows by their experts, and the way back."""

    def __init__(self, experts_of_rows: torch.Tensor) -> None:
        self.order = experts_of_rows.float().argsort(stable=True)  # Ascend sorts integers on its slow cores
        places = torch.arange(len(self.order), device=self.order.device)
        self.inverse = torch.empty_like(self.order).scatter_(0, self.order, places)

    def sort(self, rows: torch.Tensor, copies: int = 1) -> torch.Tensor:
        """Each row stands for `copies` neighbouring ones."""
        return _permute(rows, self.order, self.inverse, copies)

    def unsort(self, rows: torch.Tensor) -> torch.Tensor:
        return _permute(rows, self.inverse, self.order, 1)


class _Permute(torch.autograd.Function):
    """Its gradient is a gather too. Indexing's own would add rows atomically, in BF16 and in no fixed order."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, copies: int) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        gradient = gradients[0].index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            gradient = gradient.unflatten(0, (-1, ctx.copies)).sum(1)
        return gradient, None, None, None


def _permute(rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, copies: int) -> torch.Tensor:
    permuted: torch.Tensor = _Permute.apply(rows, order, inverse, copies)  # type: ignore[no-untyped-call]
    return permuted


def _project(experts: Any, name: str, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    fused = getattr(experts, name)
    matrices = fused.view(len(counts), -1, fused.shape[-1])
    multiply = getattr(experts, "grouped_product", plain_grouped_product)
    # Without rows, the weights still need a gradient, or the other ranks would wait for it.
    product: torch.Tensor = multiply(rows, matrices, counts) if len(rows) else rows @ matrices[0].T
    if getattr(experts, "has_bias", False):
        biases = getattr(experts, f"{name}_bias").float()  # so that their gradients are added up in FP32
        product = product + biases.repeat_interleave(counts, dim=0, output_size=len(rows)).to(product.dtype)
    return product


def _apply_experts(experts: Any, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Rows are sorted by expert, and `counts` has an entry for each expert that this rank holds."""
    first, second = expert_matrices(experts)
    inner = _project(experts, first, rows, counts)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    if getattr(experts, "rounds_activations", False):
        inner = round_activations(inner, experts.activation_bits)
    outputs = _project(experts, second, inner, counts)
    if getattr(experts, "has_post_expert_norm", False):
        numbers = torch.arange(len(counts), device=rows.device).repeat_interleave(counts, output_size=len(rows))
        outputs = experts._apply_post_expert_norm(outputs, numbers)
    return outputs


def experts_forward(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if getattr(experts, "rounds_activations", False):
        hidden = round_activations(hidden, experts.activation_bits)
    experts_of_rows = chosen.flatten()
    permutation = Permutation(experts_of_rows)
    counts = experts_of_rows.new_zeros(experts.num_experts)
    counts.scatter_add_(0, experts_of_rows, torch.ones_like(experts_of_rows))  # bincount would wait for the card

    weights = weights.to(hidden.dtype)
    weights_inputs = getattr(experts, "weights_inputs", False)
    rows = permutation.sort(hidden, copies=chosen.shape[-1])
    if weights_inputs:
        rows = rows * permutation.sort(weights.reshape(-1, 1))
    apply = functools.partial(_apply_experts, experts)
    dispatch = getattr(experts, "dispatch", None)
    rows = dispatch(rows, counts, apply) if dispatch else apply(rows, counts)
    by_token = permutation.unsort(rows).view(*chosen.shape, -1)
    return by_token.sum(1) if weights_inputs else (by_token * weights[..., None]).sum(1)
