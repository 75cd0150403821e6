"""The grid in native code, which runs without the GIL."""

import ctypes
import threading
from typing import Any

import numpy as np

from yeto.quant.files.tensor_file import DTYPES, Array
from yeto.quant.grid import FP8, Divide, half_range
from yeto.quant.native.machine_code import entry_address

IN_MEMORY = -1
"""In place of a file descriptor: the matrix is in the buffer already."""
_POINTER = ctypes.c_void_p
_NUMBER = ctypes.c_int64
_SIGNATURE = ctypes.CFUNCTYPE(
    _NUMBER, _POINTER, _NUMBER, _POINTER, _POINTER, _POINTER, _NUMBER, ctypes.c_float, _NUMBER
)
_loading = threading.Lock()
_loaded: list[Any] = []


def _native() -> Any:
    with _loading:
        if not _loaded:
            _loaded.append(_SIGNATURE(entry_address()))
    return _loaded[0]


def quantize_matrices(matrices: Array, values: Array, codes: Array, scales: Array, bits: int, divide: Divide) -> int:
    """Read each BF16 matrix into `values`, and append its codes and scales. Returns how many were whole and finite.

    `matrices` has an int64 row for each: a file descriptor, a byte offset, its rows and its columns.
    """
    sizes = matrices[:, 2] * matrices[:, 3]
    if 2 * sizes.max() > values.nbytes or sizes.sum() > codes.nbytes or 2 * matrices[:, 2].sum() > scales.nbytes:
        raise ValueError("A buffer is too small for the matrices.")
    buffers = (array.ctypes.data for array in (values, codes, scales))
    done: int = _native()(matrices.ctypes.data, len(matrices), *buffers, bits, half_range(bits), divide == "bf16")
    return done


def quantize_rows(values: Array, bits: int, divide: Divide = "fp32", codes: Array | None = None) -> tuple[Array, Array]:
    """int8 codes [rows, columns] and BF16 scales [rows, 1]. NaN or infinity raises ValueError. Releases the GIL.

    FP8 codes come as their bits.
    """
    if values.ndim != 2 or bits not in (FP8, *range(2, 9)) or divide not in ("fp32", "bf16"):
        raise ValueError("The grid takes a matrix, 2 to 8 bits, and a division in fp32 or bf16.")
    if codes is None:
        codes = np.empty(values.shape, np.int8)
    elif codes.shape != values.shape or codes.dtype != np.int8 or not codes.flags.writeable:
        raise ValueError("The buffer for the codes must be int8, in the matrix's shape.")
    contiguous_codes = np.ascontiguousarray(codes)
    scales = np.empty((len(values), 1), DTYPES["BF16"])
    matrix = np.array([[IN_MEMORY, 0, *values.shape]], np.int64)
    if not quantize_matrices(
        matrix, np.ascontiguousarray(values, scales.dtype), contiguous_codes, scales, bits, divide
    ):
        raise ValueError("The values hold NaN or infinity.")
    if contiguous_codes is not codes:
        codes[:] = contiguous_codes
    return codes, scales
