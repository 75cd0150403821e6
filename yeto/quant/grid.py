"""The integer grid: symmetric, with one BF16 scale for each output row.

    scale = bf16(max|row| / (2^(bits-1) - 0.5)), or ZERO_ROW_SCALE if that is 0
    code  = clamp(round_half_even(value / scale), -2^(bits-1), 2^(bits-1) - 1)

Values are rounded to BF16 first. Rows are independent, so any slice of rows gives the same result as the whole.
`quant.kernel` computes this natively and `modeling.grid` in torch.
"""

from typing import Literal

from yeto.families import Scheme as Scheme

Divide = Literal["fp32", "bf16"]
"""The precision of the quotient. The reference GLM checkpoint uses FP32, and compressed-tensors BF16."""

WEIGHT_BITS: dict[str, int] = {"w4a8": 4, "w8a8": 8}
ACTIVATION_BITS = 8
ZERO_ROW_SCALE = 0.0078125
"""BF16's epsilon."""


def half_range(bits: int) -> float:
    return (1 << (bits - 1)) - 0.5


def code_range(bits: int) -> tuple[int, int]:
    return -(1 << (bits - 1)), (1 << (bits - 1)) - 1
