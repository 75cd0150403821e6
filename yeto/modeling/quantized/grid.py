"""`quant.grid` in torch, for any device, and the codes of the activations that go with it."""

import functools

import torch

from yeto.modeling.kernels.stretches import Fuser, Stretch, Tensors, fused
from yeto.quant.grid import ACTIVATION_BITS, FP8, FP8_LIMIT, ZERO_ROW_SCALE, Divide, code_range, half_range

_FP32_EXPONENT = 0x7F800000
_SMALLEST_NORMAL_FP8 = 2**-6


def _divided(values: torch.Tensor, divisor: float) -> torch.Tensor:
    # Given a Python number, CUDA multiplies by its reciprocal, which rounds differently.
    return values / torch.full((1,), divisor, device=values.device)


def quantize_rows(values: torch.Tensor, bits: int, divide: Divide = "fp32") -> tuple[torch.Tensor, torch.Tensor]:
    """int8 codes, and a BF16 scale for each row of the last dimension. FP8 codes come as their bits."""
    exact = values.bfloat16().float()
    scales = _divided(exact.abs().amax(-1, keepdim=True), half_range(bits)).bfloat16()
    scales.masked_fill_(scales == 0, ZERO_ROW_SCALE)
    quotients = exact.div_(scales.float())
    if divide == "bf16":
        quotients = quotients.bfloat16()
    if bits == FP8:
        return _fp8_bits(_nearest_fp8(quotients)), scales
    return quotients.round_().clamp_(*code_range(bits)).to(torch.int8), scales


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, bits: int = 8) -> torch.Tensor:
    values = _fp8_values(codes) if bits == FP8 else codes
    return values.to(dtype).mul_(scales.to(dtype))


def activation_codes(values: torch.Tensor, bits: int = ACTIVATION_BITS) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes' values in FP32, and an FP32 scale for each token."""
    exact = values.to(torch.float32, copy=True)
    scales = exact.abs().amax(-1, keepdim=True).div_(half_range(bits)).clamp_(min=1e-30)
    quotients = exact.div_(scales)
    return _nearest_fp8(quotients) if bits == FP8 else quotients.round_().clamp_(*code_range(bits)), scales


@functools.cache
def _quantizing(bits: int) -> Stretch:
    return Stretch(f"weights' codes, {grid_name(bits)}", lambda values: quantize_rows(values, bits), is_exact=True)


@functools.cache
def _dequantizing(bits: int, dtype: torch.dtype) -> Stretch:
    name = f"weights' values, {grid_name(bits)}"
    return Stretch(name, lambda codes, scales: (dequantize(codes, scales, dtype, bits),), is_exact=True)


def fused_codes(fuser: Fuser | None, values: torch.Tensor, bits: int) -> Tensors:
    """`quantize_rows` as one kernel."""
    return fused(fuser, _quantizing(bits), values)


def fused_values(
    fuser: Fuser | None, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, bits: int
) -> torch.Tensor:
    """`dequantize` as one kernel."""
    return fused(fuser, _dequantizing(bits, dtype), codes, scales)[0]


def grid_name(bits: int) -> str:
    return "FP8" if bits == FP8 else f"int{bits}"


def _nearest_fp8(values: torch.Tensor) -> torch.Tensor:
    """In FP32 throughout, since a trainer's card may have no FP8."""
    clamped = values.float().clamp(-FP8_LIMIT, FP8_LIMIT)
    power_of_two = (clamped.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
    step = power_of_two.clamp_(min=_SMALLEST_NORMAL_FP8).div_(8)
    return clamped.div_(step).round_().mul_(step)


def _fp8_bits(values: torch.Tensor) -> torch.Tensor:
    """Of FP32 values that FP8 holds exactly."""
    size = values.abs()
    normal = (size.view(torch.int32) >> 20) - (120 << 3)  # the two exponents' biases differ by 120
    bits = torch.where(size < _SMALLEST_NORMAL_FP8, (size * 512).int(), normal)
    return (bits - 128 * (values.view(torch.int32) < 0)).to(torch.int8)


def _fp8_values(codes: torch.Tensor) -> torch.Tensor:
    bits = codes.int() & 0x7F
    normal = ((bits + (120 << 3)) << 20).view(torch.float32)
    size = torch.where(bits < 8, bits / 512, normal)
    return torch.where(codes < 0, -size, size)
