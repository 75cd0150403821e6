"""Puts an unquantized checkpoint's weights on a grid, and leaves them in the form that plain transformers loads."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from yeto.families import Scheme
from yeto.quant.convert import plan_layout
from yeto.quant.files.tensor_file import DTYPES, Array
from yeto.quant.files.weights import Weight
from yeto.quant.grid import FP8
from yeto.quant.layout import Output
from yeto.quant.native.kernel import quantize_rows
from yeto.quant.source import Source
from yeto.quant.writer import usable_cores

_BAND_ELEMENTS = 1 << 22


def round_in_place(folder: Path, scheme: Scheme, template: Path | None = None) -> None:
    """Replace each weight that `requant` would quantize with its codes times its scales."""
    layout = plan_layout(Source.open(folder), scheme, template)
    quantized = [output for output in layout.outputs if output.holds == "codes"]
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
        list(pool.map(_round_weight, quantized))


def _writable_rows(weight: Weight) -> Array:
    """The weight's place in its file, as [out, in]. It may be one expert's part of a fused tensor."""
    stored = weight.stored
    tensor = np.memmap(stored.path, DTYPES[stored.dtype], "r+", stored.offset, stored.shape)
    if len(weight.shape) > 2:  # a template keeps these experts fused
        return tensor.reshape(-1, weight.columns)
    matrix = tensor.reshape(-1, *stored.shape[-2:])[weight.slab]
    if weight.transposed:
        matrix = matrix.T
    rows: Array = matrix[weight.first_row : weight.first_row + weight.rows]
    return rows


def _round_weight(output: Output) -> None:
    rows = _writable_rows(output.weight)
    height = max(1, _BAND_ELEMENTS // rows.shape[1])
    for start in range(0, len(rows), height):
        band = rows[start : start + height]
        codes, scales = quantize_rows(band, output.bits)
        if output.bits == FP8:
            codes = codes.view(DTYPES["F8_E4M3"])
        band[:] = codes.astype(np.float32) * scales.astype(np.float32)
