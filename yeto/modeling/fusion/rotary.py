"""Rotary positions, by the model's own function, in one kernel for the queries and one for the keys."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from yeto.modeling.kernels.stretches import Fuser, Stretch, Tensors, input_gradients

_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
Rotate = Callable[..., Any]


def _on_ascend(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    rotate = importlib.import_module("torch_npu").npu_rotary_mul
    return (rotate(states[None], cos[None, :, None], sin[None, :, None])[0],)


@functools.cache
def _rotation(rotate: Rotate, side: int) -> Stretch:
    """Of states [tokens, heads, size], by tables [tokens, size]. `side` is 0 for queries and 1 for keys."""

    def function(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
        by_head = states.transpose(0, 1)[None]
        pair = [by_head[:, :1], by_head[:, :1]]  # the other side's result is thrown away
        pair[side] = by_head
        return (rotate(*pair, cos[None], sin[None])[side][0].transpose(0, 1),)

    return Stretch(f"rotary positions of {('queries', 'keys')[side]}", function, ascend=_on_ascend)


class _Rotate(torch.autograd.Function):
    """A rotation is linear, so its gradient does not depend on the states, and they are not kept."""

    @staticmethod
    def forward(ctx: Any, fuser: Fuser, stretch: Stretch, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs[1:])
        ctx.fuser = fuser
        ctx.stretch = stretch
        ctx.dtype = inputs[0].dtype
        return fuser.run(stretch, *inputs)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient = gradients[0].contiguous()
        inputs = [gradient.to(ctx.dtype), *ctx.saved_tensors]
        return None, None, *input_gradients(ctx.fuser, ctx.stretch, inputs, [gradient], [True, False, False])


def _is_usual(query: Any, key: Any, cos: Any, sin: Any) -> bool:
    """States [1, heads, tokens, size], with fixed tables [1, tokens, rotated size]."""
    if not all(map(torch.is_tensor, (query, key, cos, sin))) or cos.requires_grad or sin.requires_grad:
        return False
    is_one_row = query.dim() == key.dim() == 4 and cos.dim() == 3 and len(query) == len(cos) == 1
    return bool(is_one_row and query.shape[2] == key.shape[2] == cos.shape[1] and query.shape[3] == key.shape[3])


def _fused_rotation(rotate: Rotate, fuser: Fuser, *arguments: Any, **options: Any) -> Any:
    if options or len(arguments) != 4 or not _is_usual(*arguments):
        return rotate(*arguments, **options)
    *pair, cos, sin = arguments
    rotated = (
        _Rotate.apply(fuser, _rotation(rotate, side), states.squeeze(0).transpose(0, 1), cos[0], sin[0])  # type: ignore[no-untyped-call]
        for side, states in enumerate(pair)
    )
    return tuple(states.transpose(0, 1)[None] for states in rotated)


def _with_functions(forward: Callable[..., Any], code: Any, functions: dict[str, Rotate]) -> Callable[..., Any]:
    """Attention finds them by their global names. They are put back, since other models share that code."""

    @functools.wraps(forward)
    def attend(*arguments: Any, **options: Any) -> Any:
        with mock.patch.multiple(code, **functions):  # type: ignore[call-overload]
            return forward(*arguments, **options)

    return attend


def fuse_rotary(layer: Any, fuser: Fuser) -> None:
    for attention in layer.children():
        code = sys.modules[type(attention).__module__]
        names = [name for name in _FUNCTIONS if hasattr(code, name)]
        if names and "Attention" in type(attention).__name__:
            functions: dict[str, Rotate] = {
                name: functools.partial(_fused_rotation, getattr(code, name), fuser) for name in names
            }
            attention.forward = _with_functions(attention.forward, code, functions)
