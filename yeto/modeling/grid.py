"""`quant.grid` in torch, for any device, and the rounding of activations that goes with it."""

from typing import Any

import torch

from yeto.quant.grid import ACTIVATION_BITS, ZERO_ROW_SCALE, Divide, code_range, half_range


def _divided(values: torch.Tensor, divisor: float) -> torch.Tensor:
    # Given a Python number, CUDA multiplies by its reciprocal, which rounds differently.
    return values / torch.full((1,), divisor, device=values.device)


def quantize_rows(values: torch.Tensor, bits: int, divide: Divide = "fp32") -> tuple[torch.Tensor, torch.Tensor]:
    """int8 codes, and a BF16 scale for each row of the last dimension."""
    exact = values.bfloat16().float()
    scales = _divided(exact.abs().amax(-1, keepdim=True), half_range(bits)).bfloat16()
    scales.masked_fill_(scales == 0, ZERO_ROW_SCALE)
    quotients = exact.div_(scales.float())
    if divide == "bf16":
        quotients = quotients.bfloat16()
    return quotients.round_().clamp_(*code_range(bits)).to(torch.int8), scales


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return codes.to(dtype).mul_(scales.to(dtype))


def activation_codes(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole numbers in FP32, and an FP32 scale for each token."""
    exact = values.to(torch.float32, copy=True)
    scales = exact.abs().amax(-1, keepdim=True).div_(half_range(ACTIVATION_BITS)).clamp_(min=1e-30)
    return exact.div_(scales).round_().clamp_(*code_range(ACTIVATION_BITS)), scales


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        codes, scales = activation_codes(values)
        return codes.mul_(scales).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def round_activations(values: torch.Tensor) -> torch.Tensor:
    """As an int8 engine sees them. The gradient passes as if nothing had happened."""
    rounded: torch.Tensor = _StraightThrough.apply(values)  # type: ignore[no-untyped-call]
    return rounded


def _rounded_input(module: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor] | None:
    return (round_activations(inputs[0]),) if module.rounds_activations else None


def round_inputs_of(module: Any, rounds: bool = True) -> None:
    """For a linear, or for fused experts, whose forward pass in `modeling.experts` looks for the mark."""
    if isinstance(module, torch.nn.Linear) and not hasattr(module, "rounds_activations"):
        module.register_forward_pre_hook(_rounded_input)
    module.rounds_activations = rounds
