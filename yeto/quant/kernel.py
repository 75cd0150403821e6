"""The grid as one fused, vectorised loop. numba compiles it for this processor, so no compiler is needed."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from yeto.quant.grid import FP8, FP8_LIMIT, ZERO_ROW_SCALE, Divide, half_range
from yeto.quant.tensor_file import BF16, Array


def _compiled(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to write the cache
        return numba.njit(**options)(function)


@_compiled
def _widen(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@_compiled
def _round_to_bf16(value: Any) -> Any:
    bits = np.float32(value).view(np.uint32)
    nearest_even = np.uint32(bits + np.uint32(0x7FFF) + np.uint32((bits >> np.uint32(16)) & np.uint32(1)))
    return np.uint32(nearest_even & np.uint32(0xFFFF0000)).view(np.float32)


@_compiled
def _quotient(bits: Any, reciprocal: Any) -> Any:
    """A product that rounds as the quotient would, and costs less.

    A quotient of two BF16 values is either exactly a tie, or 2^-18 of itself away from one. The product is off by
    2^-22 at most, so dropping its last four bits puts a tie back, and makes no new one.
    """
    product = np.float32(_widen(bits) * reciprocal).view(np.uint32)
    return np.uint32(np.uint32(product + np.uint32(8)) & np.uint32(0xFFFFFFF0)).view(np.float32)


@_compiled
def _larger(largest: Any, bits: Any) -> Any:
    """Without their sign, floats order as their bits do, and NaN and infinity come last."""
    return max(largest, np.uint16(bits & np.uint16(0x7FFF)))


@_compiled
def _code(quotient: Any, high: Any) -> Any:
    return min(max(np.int32(np.rint(quotient)), np.int32(-high - 1)), high)


@_compiled
def _quantize(values: Any, codes: Any, scales: Any, half: Any, zero_scale: Any, in_bf16: bool) -> bool:
    rows, columns = values.shape
    high = np.int32(half)
    largest = np.uint16(0)
    for column in range(columns if rows else 0):
        largest = _larger(largest, values[0, column])
    for row in range(rows):
        if largest >= 0x7F80:
            return False
        scale = _round_to_bf16(_widen(largest) / half)
        if scale == 0:
            scale = zero_scale
        scales[row] = np.float32(scale).view(np.uint32) >> 16
        # Each loop also scans the next row, so that the wait for memory overlaps the arithmetic.
        source = values[row]
        following = values[min(row + 1, rows - 1)]
        target = codes[row]
        reciprocal = np.float32(1) / scale
        largest = np.uint16(0)
        if not 1e-30 < scale < 1e30:  # the reciprocal would overflow, or lose bits
            for column in range(columns):
                exact = _widen(source[column]) / scale
                target[column] = _code(_round_to_bf16(exact) if in_bf16 else exact, high)
                largest = _larger(largest, following[column])
        elif in_bf16:
            for column in range(columns):
                target[column] = _code(_round_to_bf16(_quotient(source[column], reciprocal)), high)
                largest = _larger(largest, following[column])
        else:
            for column in range(columns):
                target[column] = _code(_quotient(source[column], reciprocal), high)
                largest = _larger(largest, following[column])
    return True


@_compiled
def _fp8_code(quotient: Any) -> Any:
    """The bits of the nearest E4M3 value, ties to even."""
    sign = (np.float32(quotient).view(np.uint32) >> np.uint32(24)) & np.uint32(0x80)
    size = min(abs(quotient), np.float32(FP8_LIMIT))
    if size < np.float32(2**-6):  # subnormal, in steps of 2^-9
        return np.uint8(sign | np.uint32(np.rint(size * np.float32(512))))
    bits = np.float32(size).view(np.uint32)
    rounded = (bits + np.uint32(0x7FFFF) + ((bits >> np.uint32(20)) & np.uint32(1))) >> np.uint32(20)
    return np.uint8(sign | (rounded - np.uint32(120 << 3)))  # the two exponents' biases differ by 120


@_compiled
def _quantize_to_fp8(values: Any, codes: Any, scales: Any, half: Any, zero_scale: Any, in_bf16: bool) -> bool:
    rows, columns = values.shape
    for row in range(rows):
        largest = np.uint16(0)
        for column in range(columns):
            largest = _larger(largest, values[row, column])
        if largest >= 0x7F80:
            return False
        scale = _round_to_bf16(_widen(largest) / half)
        if scale == 0:
            scale = zero_scale
        scales[row] = np.float32(scale).view(np.uint32) >> 16
        for column in range(columns):
            exact = _widen(values[row, column]) / scale
            codes[row, column] = _fp8_code(_round_to_bf16(exact) if in_bf16 else exact)
    return True


def quantize_rows(values: Array, bits: int, divide: Divide = "fp32", codes: Array | None = None) -> tuple[Array, Array]:
    """int8 codes [rows, columns] and BF16 scales [rows, 1]. NaN or infinity raises ValueError. Releases the GIL.

    FP8 codes come as their bits.
    """
    if values.ndim != 2 or bits not in (FP8, *range(2, 9)) or divide not in ("fp32", "bf16"):
        raise ValueError("The grid takes a matrix, 2 to 8 bits, and a division in fp32 or bf16.")
    if codes is None:
        codes = np.empty(values.shape, np.int8)
    elif codes.shape != values.shape or codes.dtype != np.int8:
        raise ValueError("The buffer for the codes must be int8, in the matrix's shape.")
    scales = np.empty(len(values), np.uint16)
    rounded = np.ascontiguousarray(values, BF16).view(np.uint16)
    quantize = _quantize_to_fp8 if bits == FP8 else _quantize
    if not quantize(rounded, codes, scales, np.float32(half_range(bits)), np.float32(ZERO_ROW_SCALE), divide == "bf16"):
        raise ValueError("The values hold NaN or infinity.")
    return codes, scales.view(BF16).reshape(-1, 1)
