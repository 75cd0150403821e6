"""A checkpoint's tensors as the model means them: experts one by one, rows as outputs, scales applied."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yeto.errors import BadInput
from yeto.families import FamilyLayout, family_of
from yeto.quant.checkpoint import CONFIG, Checkpoint, text_config
from yeto.quant.tensor_file import BF16, DTYPES, Array, StoredTensor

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
    scales: StoredTensor | None = None
    scale_block: tuple[int, int] = (1, 1)
    fold: Fold | None = None

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.elements // self.columns if self.columns else 0

    def read(self, start: int, stop: int, scratch: Array | None = None) -> Array:
        if self.transposed:
            values = self._read_transposed(self.first_row + start, self.first_row + stop)
        else:
            first = (self.slab * self.stored.shape[-2] if self.slab else 0) + self.first_row
            values = self._read_stored(first + start, first + stop, self.columns, scratch)
        if self.fold:
            values = _folded(values, self.fold, start, DTYPES[self.dtype])
        return values

    def read_elements(self, start: int, stop: int, scratch: Array | None = None) -> Array:
        """A range of the flattened tensor. Unless rows matter to the values, it reads no more than that."""
        if not (self.transposed or self.scales or self.fold or self.slab or self.first_row):
            return self.stored.read(start, stop - start, scratch)
        first = start // self.columns
        rows = self.read(first, -(-stop // self.columns), scratch)
        return rows.reshape(-1)[start - first * self.columns : stop - first * self.columns]

    def _read_stored(self, start: int, stop: int, width: int, scratch: Array | None = None) -> Array:
        values = self.stored.read(start * width, (stop - start) * width, scratch).reshape(stop - start, width)
        if self.scales is None or start == stop:
            return values
        height = self.stored.shape[-2]
        (block_rows, block_columns) = self.scale_block
        rows = np.arange(start, stop)
        bands = rows // height * -(-height // block_rows) + rows % height // block_rows
        across = -(-width // block_columns)
        scales = self.scales.read(int(bands[0]) * across, int(bands[-1] - bands[0] + 1) * across).astype(np.float32)
        scales = scales.reshape(-1, across)[bands - bands[0]]
        # A table is several times faster than converting 8-bit floats one by one.
        widened = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32).take(values.view(np.uint8))
        widened *= scales if across == 1 else np.repeat(scales, block_columns, axis=1)[:, :width]
        return widened.astype(BF16)

    def _read_transposed(self, start: int, stop: int) -> Array:
        height, width = self.stored.shape[-2:]
        values = np.empty((stop - start, height), BF16 if self.scales else DTYPES[self.stored.dtype])
        bits = f"u{values.itemsize}"
        step = max(1, _BAND_ELEMENTS // width)  # a band that stays in the cache while it is turned
        for row in range(0, height, step):
            band = self._read_stored(self.slab * height + row, self.slab * height + min(row + step, height), width)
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
        if dtype != BF16:
            return exact.astype(dtype)
        # The way to BF16 leads through FP32. Rounding to odd there keeps the second rounding from seeing a false tie.
        single = exact.astype(np.float32)
        bits = single.view(np.uint32)
        inexact = single != exact
        bits -= np.abs(single) > np.abs(exact)
        bits |= inexact
        return single.astype(BF16)


def stored_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Each tensor under its own name and shape. One in FP8, or in integers with scales, reads as BF16."""
    weights = {}
    consumed = set()
    for name, tensor in checkpoint.tensors.items():
        weight = Weight(name, tensor.shape, tensor.dtype, tensor)
        is_fp8 = tensor.dtype.startswith("F8")
        scales = checkpoint.tensors.get(f"{name}_scale")
        if is_fp8 and not (scales and scales.shape == (*tensor.shape[:-1], 1)):
            scales = checkpoint.tensors.get(f"{name}_scale_inv")
        if is_fp8 or (tensor.dtype == "I8" and scales):
            if scales is None:
                raise BadInput(
                    f"{tensor.path}: the FP8 tensor {name} has no {name}_scale_inv. "
                    "Use a block-scaled FP8 or a BF16 model."
                )
            weight = replace(weight, dtype="BF16", scales=scales, scale_block=_scale_block(checkpoint, tensor, scales))
            consumed.add(scales.name)
        weights[name] = weight
    return {name: weight for name, weight in weights.items() if name not in consumed}


def _scale_block(checkpoint: Checkpoint, tensor: StoredTensor, scales: StoredTensor) -> tuple[int, int]:
    settings = checkpoint.config.get("quantization_config") or {}
    block = (
        (1, *tensor.shape[-1:]) if scales.name.endswith("_scale") else settings.get("weight_block_size") or (128, 128)
    )
    if (
        len(tensor.shape) > 1
        and isinstance(block, list | tuple)
        and [type(size) for size in block] == [int, int]
        and min(block) > 0
    ):
        bands, across = (-(-size // step) for size, step in zip(tensor.shape[-2:], block, strict=True))
        if scales.elements == math.prod(tensor.shape[:-2]) * bands * across and (
            across == 1 or scales.shape[-1] == across
        ):
            return block[0], block[1]
    raise BadInput(
        f"{scales.path}: {scales.name} has the shape {list(scales.shape)}, which does not cover {list(tensor.shape)} "
        f"in blocks of {block}. Check `quantization_config` in {CONFIG}."
    )


def model_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    """As `stored_weights`, with fused experts split into `experts.E.gate_proj.weight` and its like."""
    family = family_of(checkpoint.config)
    stored = stored_weights(checkpoint)
    weights: dict[str, Weight] = {}
    for name, weight in stored.items():
        block, separator, part = name.rpartition(f".{family.block}.")
        pair = next((pair for pair in (family.fused, FamilyLayout.fused) if part in pair), None)
        if not separator or pair is None:
            weights[name] = weight
            continue
        prefix = block + separator
        if not all(prefix + fused_name in stored for fused_name in pair):
            raise BadInput(f"{checkpoint.folder}: {prefix} has only one of {' and '.join(pair)}. Save the model again.")
        transposed = _is_transposed(checkpoint, *(stored[prefix + fused_name] for fused_name in pair))
        experts, out, into = (weight.shape[0], *weight.shape[:0:-1]) if transposed else weight.shape
        projections = ("gate_proj", "up_proj") if part == pair[0] else ("down_proj",)
        rows = out // len(projections)
        for expert in range(experts):
            for position, projection in enumerate(projections):
                split_name = f"{prefix}experts.{expert}.{projection}.weight"
                weights[split_name] = replace(
                    weight,
                    name=split_name,
                    shape=(rows, into),
                    slab=expert,
                    first_row=position * rows,
                    transposed=transposed,
                )
    return weights


def _is_transposed(checkpoint: Checkpoint, gate_up: Weight, down: Weight) -> bool:
    if len(down.shape) == 3:
        experts, first, second = down.shape
        fits = {False: (experts, 2 * second, first), True: (experts, second, 2 * first)}
        hidden = text_config(checkpoint.config).get("hidden_size")
        for transposed, shape in fits.items():
            if shape == gate_up.shape and hidden in (None, second if transposed else first):
                return transposed
    raise BadInput(
        f"{gate_up.stored.path}: {gate_up.name} {list(gate_up.shape)} and {down.name} {list(down.shape)} are not fused "
        f"experts of the hidden size in {CONFIG}. Take the config and the weights from the same model."
    )
