"""The grid as one fused, vectorised loop. numba compiles it for this processor, so no compiler is needed."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from yeto.quant.grid import FP8, FP8_LIMIT, ZERO_ROW_SCALE

_INFINITY = 0x7F80
"""Its bits in BF16."""
# Everything is a bare pointer, and nothing raises, so the machine code runs without numba.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_compiled: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS)
_pread = types.ExternalFunction(
    "pread", types.int64(types.int32, types.CPointer(types.uint16), types.int64, types.int64)
)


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
def _store_scale(scales: Any, row: int, largest: Any, half: Any) -> Any:
    """Write the row's scale in BF16, and return it in FP32."""
    scale = _round_to_bf16(_widen(largest) / half)
    if scale == 0:
        scale = np.float32(ZERO_ROW_SCALE)
    scales[row] = np.float32(scale).view(np.uint32) >> 16
    return scale


@_compiled
def _code(quotient: Any, high: Any) -> Any:
    return min(max(np.int32(np.rint(quotient)), np.int32(-high - 1)), high)


@_compiled
def _quantize(values: Any, codes: Any, scales: Any, rows: int, columns: int, half: Any, in_bf16: bool) -> bool:
    high = np.int32(half)
    largest = np.uint16(0)
    for column in range(columns if rows else 0):
        largest = _larger(largest, values[column])
    for row in range(rows):
        if largest >= _INFINITY:
            return False
        scale = _store_scale(scales, row, largest, half)
        # Each loop also scans the next row, so that the wait for memory overlaps the arithmetic.
        source = _advanced(values, row * columns)
        following = _advanced(values, min(row + 1, rows - 1) * columns)
        target = _advanced(codes, row * columns)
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
def _quantize_to_fp8(values: Any, codes: Any, scales: Any, rows: int, columns: int, half: Any, in_bf16: bool) -> bool:
    for row in range(rows):
        largest = np.uint16(0)
        for column in range(columns):
            largest = _larger(largest, values[row * columns + column])
        if largest >= _INFINITY:
            return False
        scale = _store_scale(scales, row, largest, half)
        for column in range(columns):
            exact = _widen(values[row * columns + column]) / scale
            codes[row * columns + column] = _fp8_code(_round_to_bf16(exact) if in_bf16 else exact)
    return True


def _quantize_matrices(
    table: Any, count: int, values: Any, codes: Any, scales: Any, bits: int, half: Any, in_bf16: int
) -> int:
    """See `kernel.quantize_matrices`."""
    for number in range(count):
        descriptor = table[4 * number]
        offset = table[4 * number + 1]
        rows = table[4 * number + 2]
        columns = table[4 * number + 3]
        size = rows * columns
        if descriptor >= 0 and _pread(np.int32(descriptor), values, 2 * size, offset) != 2 * size:
            return number
        if bits == FP8:
            is_finite = _quantize_to_fp8(values, codes, scales, rows, columns, half, in_bf16 != 0)
        else:
            is_finite = _quantize(values, codes, scales, rows, columns, half, in_bf16 != 0)
        if not is_finite:
            return number
        codes = _advanced(codes, size)
        scales = _advanced(scales, rows)
    return count


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _advanced(typing_context: Any, pointer: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, elements), generate


def compile_to_llvm() -> tuple[str, str]:
    """The optimised module, and the name of its entry."""
    pointer = types.CPointer
    signature = types.int64(
        *(pointer(types.int64), types.int64),
        *(pointer(types.uint16), pointer(types.int8), pointer(types.uint16)),
        *(types.int64, types.float32, types.int64),
    )
    function = numba.cfunc(signature, **_OPTIONS)(_quantize_matrices)
    return function.inspect_llvm(), function.native_name
