"""Packs: objects of a few megabytes, each a run of encoded blocks. One takes one request, and has its own digest."""

import struct
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from yeto.exchange.records import FORMAT_VERSION, Malformed, NewerFormat
from yeto.exchange.releases.manifest import MAX_BLOCK_BYTES, Entry, Stream, digest_of

PACK_BYTES = 16 << 20
MAX_PACK_BYTES = PACK_BYTES + 4 * MAX_BLOCK_BYTES
TRANSFERS = 4
_START = struct.Struct("<8sI")
_MAGIC = b"yetopack"
_FRAME = struct.Struct("<IBI")


class Frame(NamedTuple):
    block: int
    encoding: int
    offset: int
    length: int


class PackWriter:
    """Uploads while the next blocks are encoded, and holds a bounded number of packs."""

    def __init__(self, stream: Stream, release: str, prefix: str, pool: ThreadPoolExecutor) -> None:
        self.stream = stream
        self.release = release
        self.prefix = prefix
        self.pool = pool
        self.entries: list[Entry] = []
        self.uploads: list[Future[None]] = []
        self.pending = bytearray()

    def add(self, block: int, encoding: int, payload: bytes) -> None:
        self.pending += _FRAME.pack(block, encoding, len(payload)) + payload
        if len(self.pending) >= PACK_BYTES:
            self._send()

    def _send(self) -> None:
        data = _START.pack(_MAGIC, FORMAT_VERSION) + self.pending
        self.pending = bytearray()
        entry = Entry(name=f"{self.prefix}-{len(self.entries):06d}.pack", size=len(data), digest=digest_of(data))
        self.entries.append(entry)
        if len(self.uploads) >= TRANSFERS:
            self.uploads.pop(0).result()
        self.uploads.append(self.pool.submit(self.stream.put_pack, self.release, entry.name, data))

    def close(self) -> list[Entry]:
        if self.pending:
            self._send()
        for upload in self.uploads:
            upload.result()
        return self.entries


def frames(data: bytes, key: str) -> Iterator[Frame]:
    try:
        magic, version = _START.unpack_from(data)
        if magic == _MAGIC and version > FORMAT_VERSION:
            raise NewerFormat(f"{key} has format version {version}. Upgrade yeto.")
        offset = _START.size
        while magic == _MAGIC and offset < len(data):
            block, encoding, length = _FRAME.unpack_from(data, offset)
            yield Frame(block, encoding, offset + _FRAME.size, length)
            offset += _FRAME.size + length
    except struct.error:
        raise Malformed(key, "is cut short.") from None
    if offset != len(data) or magic != _MAGIC:
        raise Malformed(key, "is not a whole pack.")
