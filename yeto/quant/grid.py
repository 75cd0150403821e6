"""The grid: symmetric, with one BF16 scale for each output row.

    scale = bf16(max|row| / (2^(bits-1) - 0.5)), or ZERO_ROW_SCALE if that is 0
    code  = clamp(round_half_even(value / scale), -2^(bits-1), 2^(bits-1) - 1)

FP8 has E4M3 floats for codes, and 448 in place of 2^(bits-1) - 0.5.

Values are rounded to BF16 first. Rows are independent, so any slice of rows gives the same result as the whole.
`quant.kernel` computes this natively and `modeling.grid` in torch.
"""

from typing import Literal

Divide = Literal["fp32", "bf16"]
"""The precision of the quotient. The reference GLM checkpoint uses FP32, and compressed-tensors BF16."""

FP8 = -8
"""A grid is named by the bits of its codes, and these are negative where the codes are floats."""
FP8_LIMIT = 448.0
WEIGHT_BITS: dict[str, int] = {"w4a8": 4, "w8a8": 8, "fp8": FP8}
ACTIVATION_BITS = 8
ZERO_ROW_SCALE = 0.0078125
"""BF16's epsilon."""


def half_range(bits: int) -> float:
    return FP8_LIMIT if bits == FP8 else (1 << (bits - 1)) - 0.5


def activation_bits(weight_bits: int) -> int:
    return FP8 if weight_bits == FP8 else ACTIVATION_BITS


def code_range(bits: int) -> tuple[int, int]:
    return -(1 << (bits - 1)), (1 << (bits - 1)) - 1
