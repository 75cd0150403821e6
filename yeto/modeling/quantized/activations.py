"""Rounds the inputs of quantized linears, as an int8 or FP8 engine does. The gradient passes straight through.

An input is rounded once, however many linears read it. A fused kernel that makes an input may round it too.
"""

import functools
from typing import Any, NamedTuple

import torch

from yeto.modeling.kept_tensors import base_of, note_recipe
from yeto.modeling.kernels.stretches import Fuser, Stretch
from yeto.modeling.quantized.grid import activation_codes, grid_name
from yeto.quant.grid import ACTIVATION_BITS


class _Rounding(NamedTuple):
    """What a rounded copy is of."""

    bits: int
    width: int
    version: int


def _on_grid(values: torch.Tensor, bits: int) -> torch.Tensor:
    codes, scales = activation_codes(values.detach(), bits)
    return codes.mul_(scales).to(values.dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        return rounded.view(values.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def _in_place_of(values: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _StraightThrough.apply(values, rounded)  # type: ignore[no-untyped-call]
    return result


def rounded_within_stretch(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounding as a part of a longer stretch. With 0 bits there is none."""
    if not bits:
        return values
    if torch.compiler.is_compiling():  # the compiler derives a gradient from operators alone
        return _on_grid(values, bits) + (values - values.detach())
    return _in_place_of(values, _on_grid(values, bits))


@functools.cache
def _rounding(bits: int) -> Stretch:
    return Stretch(f"rounding to {grid_name(bits)}", lambda rows: (_on_grid(rows, bits),))


def note_rounded(values: torch.Tensor, rounded: torch.Tensor, bits: int) -> None:
    """Say that `rounded` is `values` on the grid, which may be `values` itself. A view of all of `values` shares it."""
    rounding = _Rounding(bits, values.shape[-1], values._version)
    base_of(values).rounded = (rounding, None if rounded is values else rounded)


def round_activations(values: torch.Tensor, bits: int = ACTIVATION_BITS, fuser: Fuser | None = None) -> torch.Tensor:
    """As an engine sees them, with a scale for each row of the last dimension."""
    if values.is_inference():  # it has no version, so a change would go unseen
        return _on_grid(values, bits)
    base = base_of(values)
    is_whole = values.numel() == base.numel() and values.is_contiguous() and base.is_contiguous()
    rounding, rounded = getattr(base, "rounded", (None, None))
    if is_whole and rounding == _Rounding(bits, values.shape[-1], values._version):
        return values if rounded is None else _in_place_of(values, rounded)

    if fuser:
        make = functools.partial(fuser.run, _rounding(bits))
        rows = values.flatten(0, -2)
        [rounded] = make(rows)
        note_recipe([rounded], make, rows)
    else:
        rounded = _on_grid(values, bits)
    if is_whole:
        note_rounded(values, rounded, bits)
    return _in_place_of(values, rounded)


def input_bits(module: Any) -> int:
    """Of the grid to which a module rounds its inputs. 0 is none."""
    return getattr(module, "activation_bits", 0)


def _rounded_input(
    fuser: Fuser | None, module: Any, inputs: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, ...] | None:
    bits = input_bits(module)
    return (round_activations(inputs[0], bits, fuser), *inputs[1:]) if bits else None


def round_inputs_of(module: Any, bits: int, fuser: Fuser | None = None, *, is_linear: bool = False) -> None:
    """For a linear, or for fused experts, whose forward pass in `modeling.experts` looks for the mark."""
    if (is_linear or isinstance(module, torch.nn.Linear)) and not hasattr(module, "activation_bits"):
        module.register_forward_pre_hook(functools.partial(_rounded_input, fuser))
    module.activation_bits = bits
