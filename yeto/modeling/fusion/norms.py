"""Norms. One kernel adds the residual, normalizes, and rounds the result for the quantized linears that read it."""

import copy
import functools
import importlib
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from yeto.modeling.fusion.own_forward import agree, drawn, kind_of, own_forward
from yeto.modeling.kept_tensors import note_recipe
from yeto.modeling.kernels.stretches import Function, Fuser, Stretch, Tensors, fused, input_gradients
from yeto.modeling.quantized.activations import input_bits, note_rounded, rounded_within_stretch
from yeto.modeling.quantized.grid import grid_name

_READERS = {
    "input_layernorm": ("self_attn", "linear_attn"),
    "post_attention_layernorm": ("mlp", "feed_forward", "block_sparse_moe"),
    "pre_feedforward_layernorm": ("mlp",),
    "q_a_layernorm": ("q_b_proj",),
}
"""A norm's name, and the names of its neighbours that may read it. A wrong guess costs time, and changes no result."""
_LAST_PROJECTIONS = ("o_proj", "out_proj", "down_proj")


def _state_count(norm: Any) -> int:
    """1, or 2 for a norm that takes a gate."""
    return len(inspect.signature(type(norm).forward).parameters) - 1


def _norm_stretch(norm: Any) -> Stretch:
    """From rows, a gated norm's gate, and the parameters, to those rows and their norm.

    The rows pass through, so that the gradient of the residual is added within the norm's own.
    """
    template = copy.deepcopy(norm)
    names = [name for name, _ in norm.named_parameters()]
    states = _state_count(norm)

    def normalize(*inputs: torch.Tensor) -> Tensors:
        return inputs[0], own_forward(template, dict(zip(names, inputs[states:], strict=True)), *inputs[:states])

    def on_ascend(rows: torch.Tensor, weight: torch.Tensor) -> Tensors:
        epsilon = getattr(template, "variance_epsilon", None) or template.eps
        return rows, importlib.import_module("torch_npu").npu_rms_norm(rows, weight, epsilon=epsilon)[0]

    if states > 1:
        return Stretch("gated norm", normalize, len(names))
    return Stretch("norm", normalize, len(names), on_ascend if len(names) == 1 else None)


@functools.cache
def _with_rounding(stretch: Stretch, bits: int) -> Stretch:
    def extend(normalize: Function) -> Function:
        def and_round(*inputs: torch.Tensor) -> Tensors:
            rows, normed = normalize(*inputs)
            return rows, normed, rounded_within_stretch(normed, bits)

        return and_round

    return stretch.then(f"{stretch.name} to {grid_name(bits)}", extend, unrounded=stretch) if bits else stretch


@functools.cache
def _after_adding(stretch: Stretch) -> Stretch:
    def extend(normalize: Function) -> Function:
        return lambda stream, update, *weights: normalize(stream + update, *weights)

    return stretch.then(f"residual and {stretch.name}", extend)


class _AddAndNormalize(torch.autograd.Function):
    """Adds the residual and normalizes. Only the sum is kept, and both terms get the sum's gradient."""

    @staticmethod
    def forward(ctx: Any, fuser: Fuser, stretch: Stretch, *inputs: torch.Tensor) -> Tensors:
        outputs = fuser.run(_after_adding(stretch), *inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(outputs[0], *inputs[2:])
        ctx.fuser = fuser
        ctx.stretch = stretch
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needed = [True, *ctx.needs_input_grad[4:]]
        by_sum, *by_weights = input_gradients(ctx.fuser, ctx.stretch, ctx.saved_tensors, gradients, needed)
        return None, None, by_sum, by_sum, *by_weights


class FusedNorm:
    """Takes the place of a norm's `forward`."""

    def __init__(self, norm: Any, stretch: Stretch, readers: Sequence[Any], fuser: Fuser) -> None:
        self._norm = norm
        self._stretch = stretch
        self._readers = readers
        self._fuser = fuser
        self._state_count = _state_count(norm)

    def __call__(self, *states: Any, **options: Any) -> Any:
        shapes = {getattr(state, "shape", None) for state in states}
        is_usual = len(states) == self._state_count and len(shapes) == 1 and not options
        if not is_usual or states[0].shape[-1:] != self._norm.weight.shape:
            return type(self._norm).forward(self._norm, *states, **options)
        return self.beside_stream(*states)[1]

    def beside_stream(self, *states: torch.Tensor, adds: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual stream to go on with, and its norm. With `adds`, the stream is the sum of the two `states`."""
        bits = next(filter(None, map(input_bits, self._readers)), 0)
        stretch = _with_rounding(self._stretch, bits)
        shape = states[0].shape
        rows = [state.reshape(-1, shape[-1]) for state in states]
        weights = list(self._norm.parameters())
        if adds:
            stream, *results = _AddAndNormalize.apply(self._fuser, stretch, *rows, *weights)  # type: ignore[no-untyped-call]
            rows = [stream]
        else:
            stream, *results = fused(self._fuser, stretch, *rows, *weights)

        note_recipe(results, lambda *inputs: self._fuser.run(stretch, *inputs)[1:], *rows, *weights)
        if bits:
            note_rounded(results[0], results[1], bits)
        return stream.view(shape), results[0].view(shape)


def _is_norm(module: Any) -> bool:
    shapes = {parameter.shape for parameter in module.parameters()}
    weight = getattr(module, "weight", None)
    is_plain = not list(module.buffers()) and "forward" not in vars(module)
    return "Norm" in type(module).__name__ and is_plain and weight is not None and shapes == {(weight.numel(),)}


def _takes_rows_alone(norm: Any, stretch: Stretch) -> bool:
    """Whether the stretch, given one row, gives what the norm gives for that row within a batch."""
    width = len(norm.weight)
    states = [drawn(2, 3, width, seed=seed) for seed in range(_state_count(norm))]
    weights = {name: drawn(width, seed=9 + seed) for seed, (name, _) in enumerate(norm.named_parameters())}
    return agree(
        lambda: stretch.function(*(state[1, 2:] for state in states), *weights.values())[1],
        lambda: own_forward(norm, weights, *states)[1, 2:],
    )


def _readers(owner: Any, name: str) -> list[Any]:
    if name == "post_attention_layernorm" and hasattr(owner, "pre_feedforward_layernorm"):
        return []  # as in Gemma, where it ends the attention
    neighbours = [child for child_name, child in owner.named_children() if child_name in _READERS.get(name, ())]
    modules = [named for neighbour in neighbours for named in neighbour.named_modules()]
    return [module for path, module in modules if not path.endswith(_LAST_PROJECTIONS)]


def fuse_norms(parts: Sequence[Any], fuser: Fuser) -> None:
    """Fuse every norm within `parts`."""
    stretches: dict[Hashable, Stretch] = {}
    for owner in (module for part in parts for module in part.modules()):
        for name, norm in owner.named_children():
            if not _is_norm(norm):
                continue
            kind = kind_of(norm)
            if kind not in stretches:
                stretches[kind] = _norm_stretch(norm)
            if _takes_rows_alone(norm, stretches[kind]):
                norm.forward = FusedNorm(norm, stretches[kind], _readers(owner, name), fuser)
