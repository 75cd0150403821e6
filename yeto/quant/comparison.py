"""Two checkpoints, tensor by tensor, as they are stored."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from yeto.quant.files.checkpoint import Checkpoint
from yeto.quant.files.tensor_file import StoredTensor
from yeto.quant.hubs.download import locate
from yeto.quant.writer import usable_cores

_CHUNK_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Difference:
    name: str
    kind: Literal["missing", "extra", "dtype", "shape", "values"]
    """`missing` is in the first checkpoint alone, and `extra` in the second."""
    detail: str = ""
    values_differing: int | None = None
    largest_error: float | None = None
    """Among the values that are finite in both."""


@dataclass(frozen=True)
class Comparison:
    tensors: int
    differences: list[Difference]

    @property
    def identical(self) -> bool:
        return not self.differences


def compare(first: str | Path, second: str | Path) -> Comparison:
    """Values of one dtype are compared by their bits. The files that tensors lie in do not count."""
    ours, theirs = (Checkpoint.open(locate(model)).tensors for model in (first, second))
    names = sorted(ours.keys() | theirs.keys())
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
        differences = pool.map(lambda name: _difference(name, ours.get(name), theirs.get(name)), names)
        return Comparison(len(names), [difference for difference in differences if difference])


def _difference(name: str, ours: StoredTensor | None, theirs: StoredTensor | None) -> Difference | None:
    if ours is None or theirs is None:
        return Difference(name, "extra" if ours is None else "missing")
    if ours.shape != theirs.shape:
        return Difference(name, "shape", f"{list(ours.shape)} and {list(theirs.shape)}")
    same_dtype = ours.dtype == theirs.dtype
    differing = 0
    largest = 0.0
    for start in range(0, ours.elements, _CHUNK_ELEMENTS):
        a, b = (tensor.read(start, min(_CHUNK_ELEMENTS, ours.elements - start)) for tensor in (ours, theirs))
        with np.errstate(invalid="ignore", over="ignore"):
            bits = f"u{a.itemsize}"
            changed = a.view(bits) != b.view(bits) if same_dtype else a.astype(np.float64) != b.astype(np.float64)
            errors = np.abs(a[changed].astype(np.float64) - b[changed].astype(np.float64))
        differing += len(errors)
        largest = max(largest, float(errors[np.isfinite(errors)].max(initial=0)))
    if not same_dtype:
        return Difference(name, "dtype", f"{ours.dtype} and {theirs.dtype}", differing, largest)
    return Difference(name, "values", f"of {ours.elements:,}", differing, largest) if differing else None
