"""One block's bytes on the wire: whole, or as the values that changed."""

from enum import IntEnum
from typing import Any

import numpy as np
import zstandard

from yeto.quant.files.tensor_file import Array

_POSITION_BYTES = 4


class BlockEncoding(IntEnum):
    WHOLE = 0
    """Byte planes: a float's exponents compress, where whole floats don't."""
    NIBBLES = 1
    """int4 codes, two to a byte."""
    DELTA = 2
    """A count, then the planes of the gaps between changed values, then the planes of their zigzag differences."""


class BadBlock(ValueError):
    """A block's encoding does not fit its stated size."""


def _compress(planes: list[Array]) -> bytes:
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    parts = []
    for plane in planes:  # a flush gives each plane its own entropy tables
        parts += [
            compressor.compress(np.ascontiguousarray(plane).data),
            compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
        ]
    return b"".join([*parts, compressor.flush()])


def _expand(payload: bytes, size: int) -> Array:
    """Never holds more than `size` + 1 bytes, whatever the payload claims."""
    buffer = np.empty(size + 1, np.uint8)
    filled = 0
    try:
        with zstandard.ZstdDecompressor().stream_reader(payload) as reader:
            into: Any = buffer.data
            while filled <= size and (got := reader.readinto(into[filled:])):
                filled += got
    except zstandard.ZstdError as error:
        raise BadBlock(f"is not valid zstd: {error}") from None
    if filled != size:
        raise BadBlock(f"expands {'past' if filled > size else 'to less than'} its stated size of {size} bytes")
    return buffer[:size]


def _planes(values: Array) -> list[Array]:
    return list(values.view(np.uint8).reshape(-1, values.itemsize).T)


def _from_planes(planes: Array, width: int) -> Array:
    joined = np.empty((planes.size // width, width), np.uint8)
    for position, plane in enumerate(planes.reshape(width, planes.size // width)):
        joined[:, position] = plane
    return joined.reshape(-1)


def encode_whole(block: Array, width: int) -> tuple[BlockEncoding, bytes]:
    """`block` is bytes, and `width` the size of its values."""
    signed = block.view(np.int8)
    if width == 1 and block.size % 2 == 0 and block.size and signed.min() >= -8 and signed.max() <= 7:
        pairs = block.view("<u2")
        return BlockEncoding.NIBBLES, _compress([((pairs & 0x0F) | ((pairs >> 4) & 0xF0)).astype(np.uint8)])
    return BlockEncoding.WHOLE, _compress(_planes(block.view(f"<u{width}")))


def encode_delta(old: Array, new: Array, width: int) -> tuple[int, BlockEncoding, bytes]:
    """The number of values that changed, and their encoding, which is empty if none did."""
    before = old.view(f"<u{width}")
    after = new.view(f"<u{width}")
    changed = np.flatnonzero(before != after)
    if not changed.size:
        return 0, BlockEncoding.DELTA, b""
    if changed.size > after.size // 2:
        return changed.size, *encode_whole(new, width)
    # A small update moves a float's bits by a few units, up or down.
    steps = (after[changed] - before[changed]).view(f"<i{width}")
    zigzag = (steps << 1) ^ (steps >> (8 * width - 1))
    gaps = np.diff(changed, prepend=0).astype("<u4")
    return (
        changed.size,
        BlockEncoding.DELTA,
        changed.size.to_bytes(4, "little") + _compress([*_planes(gaps), *_planes(zigzag)]),
    )


def decode(encoding: int, payload: bytes, size: int, width: int, base: Array | None) -> Array:
    """The block's bytes. A delta changes `base` in place."""
    if encoding == BlockEncoding.WHOLE:
        return _from_planes(_expand(payload, size), width)
    if encoding == BlockEncoding.NIBBLES and size % 2 == 0:
        packed = _expand(payload, size // 2).astype("<u2")
        pairs = (packed & 0x0F) | ((packed & 0xF0) << 4)
        signed: Array = pairs | ((pairs & 0x0808) * 0x1E)  # copies each nibble's sign into its byte's high half
        return signed.view(np.uint8)
    if encoding != BlockEncoding.DELTA or base is None:
        raise BadBlock("has an unknown encoding, or is a delta with nothing to apply it to")
    count = int.from_bytes(payload[:4], "little")
    values = base.view(f"<u{width}")
    if not 0 < count <= values.size:
        raise BadBlock(f"expands past its stated size: it changes {count} of {values.size} values")
    planes = _expand(payload[4:], count * (_POSITION_BYTES + width))
    changed = np.cumsum(_from_planes(planes[: count * _POSITION_BYTES], _POSITION_BYTES).view("<u4"), dtype=np.int64)
    if changed[-1] >= values.size:
        raise BadBlock(f"expands past its stated size: it changes value {changed[-1]} of {values.size}")
    zigzag = _from_planes(planes[count * _POSITION_BYTES :], width).view(values.dtype)
    values[changed] += (zigzag >> 1) ^ np.negative(zigzag & 1)
    return base
