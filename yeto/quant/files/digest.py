"""A whole file's digest."""

from pathlib import Path

from blake3 import blake3


def content_digest(path: Path) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    buffer = memoryview(bytearray(4 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
