"""safetensors files by byte offset, so that no tensor need ever be in memory whole."""

import functools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yeto.errors import BadInput, quoted

Array = NDArray[Any]
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

ITEM_BYTES = {
    "BF16": 2,
    "F8_E4M3": 1,
    "F8_E5M2": 1,
    "F8_E8M0": 1,
    "BOOL": 1,
    "F16": 2,
    "F32": 4,
    "F64": 8,
    **{f"{sign}{bits}": bits // 8 for sign in "IU" for bits in (8, 16, 32, 64)},
}
_EXTRA_FLOATS = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


@functools.cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _EXTRA_FLOATS:
        import ml_dtypes  # it takes over half a second, and a plain conversion needs only bits

        extra: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _EXTRA_FLOATS[name]))
        return extra
    if name == "F8_E8M0":  # a bare exponent, which is read as its byte
        return np.dtype(np.uint8)
    size = ITEM_BYTES[name]
    return np.dtype(bool if name == "BOOL" else f"{name[0].lower()}{size}")


class _Dtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _numpy_dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(ITEM_BYTES)

    def __len__(self) -> int:
        return len(ITEM_BYTES)


DTYPES = _Dtypes()
FLOATS = ("BF16", "F16", "F32", "F64")


def __getattr__(name: str) -> np.dtype[Any]:
    """`BF16`, once it is asked for."""
    if name != "BF16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return DTYPES[name]


def byte_size(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * ITEM_BYTES[dtype]


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, count: int, scratch: Array | None = None) -> Array:
        """`count` elements from the `start`th. They lie in `scratch`, a byte buffer, if it is large enough."""
        dtype = DTYPES[self.dtype]
        size = count * dtype.itemsize
        buffer = scratch[:size] if scratch is not None and size <= scratch.size else np.empty(size, np.uint8)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            done = 0
            while done < size:
                got = os.preadv(descriptor, [buffer[done:].data], self.offset + start * dtype.itemsize + done)
                if not got:
                    raise BadInput(f"{self.path}: ends inside {self.name}. It changed while it was read.")
                done += got
        finally:
            os.close(descriptor)
        return buffer.view(dtype)


def write_at(descriptor: int, data: Array | bytes, offset: int) -> None:
    rest = memoryview(data) if isinstance(data, bytes) else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest = rest[written:]
        offset = offset + written


def read_header(path: Path) -> list[StoredTensor]:
    """A file's tensors, in the order of their bytes, checked against its size."""

    def damaged(cause: str) -> BadInput:
        return BadInput(f"{path}: {cause}. Copy or download the file again.")

    if not path.is_file():
        raise damaged("is missing, or not a regular file")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise BadInput(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if length > MAX_HEADER_BYTES:
            raise damaged(f"its header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
        if 8 + length > size:
            raise damaged(f"is truncated: its {size:,} bytes end inside the header")
        try:
            entries = json.loads(file.read(length))
            entries.pop("__metadata__", None)
            tensors = [_entry(path, 8 + length, name, entry) for name, entry in entries.items()]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise damaged(f"its header is not valid safetensors: {str(error)[:200]}") from None
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.elements))
    end = 8 + length
    for tensor in tensors:
        if tensor.offset != end:
            raise damaged(f"{tensor.name} overlaps its neighbour, or leaves a gap")
        end += byte_size(tensor.dtype, tensor.shape)
    if end != size:
        raise damaged(
            f"{'is truncated' if size < end else 'is too long'}: it has {size:,} bytes, and should have {end:,}"
        )
    return tensors


def _entry(path: Path, data_start: int, name: str, entry: Any) -> StoredTensor:
    dtype = entry["dtype"]
    shape = tuple(entry["shape"])
    (begin, end) = entry["data_offsets"]
    if dtype not in ITEM_BYTES:
        raise BadInput(f"{path}: {name} has the dtype {quoted(dtype)}, which yeto cannot read. Convert it to BF16.")
    numbers = (*shape, begin, end)
    if len(shape) > 8 or set(map(type, numbers)) != {int} or min(numbers) < 0:
        raise ValueError(f"{name} has a bad shape or offset")
    if end - begin != byte_size(dtype, shape):
        raise ValueError(f"the bytes of {name} do not fit its shape")
    return StoredTensor(name, dtype, shape, path, data_start + begin)


def build_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> tuple[bytes, list[int]]:
    """The bytes before the data, and the offset of each (name, dtype, shape), followed by the file's size."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ends = [0]
    for name, dtype, shape in tensors:
        ends.append(ends[-1] + byte_size(dtype, shape))
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": ends[-2:]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, [8 + len(text) + end for end in ends]


def all_finite(values: Array) -> bool:
    """By the bits, which is many times faster than isfinite on 16-bit floats."""
    if not values.size or values.dtype not in [DTYPES[name] for name in FLOATS]:
        return True
    signed = f"i{values.itemsize}"
    unsigned = f"u{values.itemsize}"
    infinity, minus_infinity = np.array([np.inf, -np.inf], values.dtype).view(unsigned).tolist()
    return bool(int(values.view(signed).max()) < infinity and int(values.view(unsigned).max()) < minus_infinity)
