"""A checkpoint's tensors as the model means them: experts one by one, rows as outputs, scales applied."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yeto.errors import BadInput
from yeto.families import FamilyLayout, family_of, is_vision
from yeto.quant.files.checkpoint import Checkpoint
from yeto.quant.files.encodings import Encoding, Encodings
from yeto.quant.files.tensor_file import DTYPES, Array, StoredTensor

_BAND_ELEMENTS = 1 << 17


@dataclass(frozen=True, eq=False)
class Fold:
    """AWQ factors: columns are multiplied, and rows, or a vector's entries, are divided."""

    columns: Array | None = None
    rows: Array | None = None
    offset: float = 0.0


@dataclass(frozen=True)
class Weight:
    """Read as rows of `columns` values. A vector is a column."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """What `read` returns."""
    stored: StoredTensor
    slab: int = 0
    """Which matrix of a fused tensor holds it."""
    first_row: int = 0
    transposed: bool = False
    encoding: Encoding | None = None
    fold: Fold | None = None

    @property
    def scales(self) -> StoredTensor | None:
        return self.encoding.scales if self.encoding else None

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.elements // self.columns if self.columns else 0

    @property
    def is_computed(self) -> bool:
        """Whether its values are other than a run of stored bytes."""
        return bool(self.transposed or self.encoding or self.fold)

    @property
    def first_stored_row(self) -> int:
        return (self.slab * self.stored.shape[-2] if self.slab else 0) + self.first_row

    def read(self, start: int, stop: int, scratch: Array | None = None) -> Array:
        if self.transposed and len(self.shape) == 3:
            values = self._read_transposed_slabs(start, stop)
        elif self.transposed:
            values = self._read_transposed(self.slab, self.first_row + start, self.first_row + stop)
        else:
            first = self.first_stored_row
            values = self._read_stored(first + start, first + stop, self.columns, scratch)
        if self.fold:
            values = _folded(values, self.fold, start, DTYPES[self.dtype])
        return values

    def read_elements(self, start: int, stop: int, scratch: Array | None = None) -> Array:
        """A range of the flattened tensor. Unless rows matter to the values, it reads no more than that."""
        if not (self.is_computed or self.slab or self.first_row):
            return self.stored.read(start, stop - start, scratch)
        first = start // self.columns
        rows = self.read(first, -(-stop // self.columns), scratch)
        return rows.reshape(-1)[start - first * self.columns : stop - first * self.columns]

    def _read_stored(self, start: int, stop: int, width: int, scratch: Array | None = None) -> Array:
        if self.encoding:
            return self.encoding.read_rows(start, stop, scratch)
        return self.stored.read(start * width, (stop - start) * width, scratch).reshape(stop - start, width)

    def _read_transposed_slabs(self, start: int, stop: int) -> Array:
        rows = self.shape[1]
        slabs = range(start // rows, -(-stop // rows))
        parts = [
            self._read_transposed(slab, max(start - slab * rows, 0), min(stop - slab * rows, rows)) for slab in slabs
        ]
        return np.concatenate(parts)

    def _read_transposed(self, slab: int, start: int, stop: int) -> Array:
        height, width = self.stored.shape[-2:]
        values = np.empty((stop - start, height), DTYPES["BF16" if self.encoding else self.stored.dtype])
        bits = f"u{values.itemsize}"
        step = max(1, _BAND_ELEMENTS // width)  # a band that stays in the cache while it is turned
        for row in range(0, height, step):
            band = self._read_stored(slab * height + row, slab * height + min(row + step, height), width)
            values.view(bits)[:, row : row + step] = band.view(bits)[:, start:stop].T
        return values


def _folded(values: Array, fold: Fold, start: int, dtype: np.dtype[Any]) -> Array:
    """In FP64, rounded once."""
    exact = values.astype(np.float64)
    if fold.columns is not None:
        exact *= fold.columns
    if fold.rows is not None:
        factors = fold.rows[start : start + len(values), None]
        exact = (exact + fold.offset) / factors - fold.offset if fold.offset else exact / factors
    with np.errstate(over="ignore"):
        if dtype != DTYPES["BF16"]:
            return exact.astype(dtype)
        # The way to BF16 leads through FP32. Rounding to odd there keeps the second rounding from seeing a false tie.
        single = exact.astype(np.float32)
        bits = single.view(np.uint32)
        inexact = single != exact
        bits -= np.abs(single) > np.abs(exact)
        bits |= inexact
        return single.astype(dtype)


def stored_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Each tensor under its own name and shape. One in 8 or 4 bits with scales reads as BF16."""
    encodings = Encodings(checkpoint)
    weights = {}
    consumed: set[str] = set()
    for name, tensor in checkpoint.tensors.items():
        encoding = encodings.of(tensor)
        if encoding:
            weights[encoding.codes.name] = _decoded(encoding, tensor)
            consumed.update(encoding.parts)
        elif not encodings.is_activation_scale(name):
            weights[name] = Weight(name, tensor.shape, tensor.dtype, tensor)
    weights = {name: weight for name, weight in weights.items() if name not in consumed}
    for name, weight in weights.items():
        if weight.dtype.startswith("F8"):
            raise BadInput(
                f"{weight.stored.path}: the FP8 tensor {name} has no {name}_scale_inv. "
                "Use a block-scaled FP8 or a BF16 model."
            )
        if encodings.is_part_of_a_weight(name):
            raise BadInput(
                f"{weight.stored.path}: {name} belongs to no weight in a form that yeto reads. "
                "Start from the BF16 model."
            )
    return weights


def _decoded(encoding: Encoding, stored: StoredTensor) -> Weight:
    """gpt-oss's BF16 experts are the other way round than its MXFP4 ones, and than the int8 ones of a release."""
    codes = encoding.codes
    is_release_expert = codes.name.endswith("_weight") and encoding.scales.shape == (1, *codes.shape[1:])
    if not is_release_expert and not stored.name.endswith("_blocks"):
        return Weight(codes.name, codes.shape, "BF16", codes, encoding=encoding)
    *matrices, rows, columns = codes.shape
    return Weight(codes.name, (*matrices, columns, rows), "BF16", codes, transposed=True, encoding=encoding)


def model_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    """As `stored_weights`, with fused experts split into `experts.E.gate_proj.weight` and its like."""
    family = family_of(checkpoint.config)
    stored = stored_weights(checkpoint)
    weights: dict[str, Weight] = {}
    for name, weight in stored.items():
        pair = _fused_pair(family, weight)
        if pair is None:
            weights[name] = weight
            continue
        is_output = name.endswith(pair[1])
        block = name.removesuffix(pair[is_output])
        if not all(block + fused_name in stored for fused_name in pair):
            raise BadInput(f"{checkpoint.folder}: {block} has only one of {' and '.join(pair)}. Save the model again.")
        transposed = _is_transposed(family, *(stored[block + fused_name] for fused_name in pair))
        experts, out, into = (weight.shape[0], *weight.shape[:0:-1]) if transposed else weight.shape
        projections = family.projections[-1:] if is_output else family.projections[:-1]
        rows = out // len(projections)
        for expert in range(experts):
            for position, projection in enumerate(projections):
                split_name = f"{block}experts.{expert}.{projection}"
                weights[split_name] = replace(
                    weight,
                    name=split_name,
                    shape=(rows, into),
                    slab=expert,
                    first_row=position * rows,
                    transposed=transposed != weight.transposed,
                )
    return weights


def _fused_pair(family: FamilyLayout, weight: Weight) -> tuple[str, str] | None:
    """The endings of a block's two tensors of fused experts, if `weight` is one of them."""
    if len(weight.shape) != 3 or is_vision(weight.name):
        return None
    for pair in (family.fused, FamilyLayout.fused):
        if weight.name.endswith((f".{pair[0]}", f".{pair[1]}")):
            return pair
    return None


def _is_transposed(family: FamilyLayout, gate_up: Weight, down: Weight) -> bool:
    if len(down.shape) == 3:
        experts, first, second = down.shape
        if gate_up.shape == (experts, second, first) and len(family.projections) == 2:  # they have no gate
            return family.transposed
        fits = {False: (experts, 2 * second, first), True: (experts, second, 2 * first)}
        for transposed, shape in fits.items():
            if shape == gate_up.shape:
                return transposed
    raise BadInput(
        f"{gate_up.stored.path}: {gate_up.name} {list(gate_up.shape)} and {down.name} {list(down.shape)} are not the "
        "two halves of fused experts. Take all the weights from the same model."
    )
