"""Bases with two weights in each byte: compressed-tensors' int4, as Kimi has, and gpt-oss's MXFP4."""

from typing import Literal, NamedTuple

import numpy as np

from yeto.errors import BadInput
from yeto.quant.checkpoint import Checkpoint
from yeto.quant.tensor_file import DTYPES, Array, StoredTensor

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_NIBBLES = {"int4": np.arange(-8, 8), "mxfp4": np.array([*_E2M1, *(-float(size) for size in _E2M1)])}
_BYTES = np.arange(256)
_PAIRS = {
    kind: np.stack([values[_BYTES & 15], values[_BYTES >> 4]], axis=1).astype(np.float32)
    for kind, values in _NIBBLES.items()
}
"""The two values in each byte. The low nibble comes first."""


class Packing(NamedTuple):
    kind: Literal["int4", "mxfp4"]
    scales: StoredTensor
    """One for each group of a row's values."""
    groups: int

    def read_rows(self, codes: StoredTensor, start: int, stop: int) -> Array:
        """`codes` has the shape of the values, and half as many bytes."""
        rows = stop - start
        width = codes.shape[-1]
        values = _PAIRS[self.kind].take(codes.read(start * width // 2, rows * width // 2), axis=0)
        scales = self.scales.read(start * self.groups, rows * self.groups)
        if self.kind == "mxfp4":  # a scale is the exponent of a power of two
            scales = np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
        grouped = values.reshape(rows * self.groups, width // self.groups) * scales.astype(np.float32)[:, None]
        return grouped.astype(DTYPES["BF16"]).reshape(rows, width)


class PackedTensor(NamedTuple):
    codes: StoredTensor
    """Under the name that the tensor has in a BF16 checkpoint."""
    packing: Packing
    parts: list[str]
    """The stored tensors that it stands for."""


def packed_tensor(checkpoint: Checkpoint, tensor: StoredTensor) -> PackedTensor | None:
    """None unless `tensor` holds packed codes."""
    if tensor.name.endswith(".weight_packed") and tensor.dtype == "I32" and len(tensor.shape) == 2:
        name = tensor.name.removesuffix("_packed")
        shape = (tensor.shape[0], 8 * tensor.shape[1])
        stated = checkpoint.tensors.get(f"{name}_shape")
        extras = [extra for extra in (f"{name}_zero_point", f"{name}_g_idx") if extra in checkpoint.tensors]
        if extras or (stated and tuple(stated.read(0, stated.elements)) != shape):
            raise BadInput(
                f"{tensor.path}: {tensor.name} is not symmetric int4 in whole groups of neighbouring columns. "
                "Start from the BF16 model."
            )
        packing = _packing(checkpoint, "int4", tensor, f"{name}_scale", shape)
        parts = [tensor.name, packing.scales.name, f"{name}_shape"]
    elif tensor.name.endswith("_blocks") and tensor.dtype == "U8" and len(tensor.shape) == 4:
        name = tensor.name.removesuffix("_blocks")
        shape = (*tensor.shape[:2], 2 * tensor.shape[2] * tensor.shape[3])  # type: ignore[assignment]
        packing = _packing(checkpoint, "mxfp4", tensor, f"{name}_scales", shape)
        parts = [tensor.name, packing.scales.name]
    else:
        return None
    return PackedTensor(StoredTensor(name, "U8", shape, tensor.path, tensor.offset), packing, parts)


def _packing(
    checkpoint: Checkpoint, kind: Literal["int4", "mxfp4"], codes: StoredTensor, name: str, shape: tuple[int, ...]
) -> Packing:
    scales = checkpoint.tensors.get(name)
    if scales is None or scales.shape[:-1] != shape[:-1] or not scales.elements or shape[-1] % scales.shape[-1]:
        raise BadInput(f"{codes.path}: {codes.name} has no {name} with a scale for each group. Copy the model again.")
    return Packing(kind, scales, scales.shape[-1])
