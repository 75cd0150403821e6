"""A model, a template or AWQ factors on their way to a node: found at their path, on the hub, or in the store."""

import contextlib
import fcntl
import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from yeto.exchange.records import Malformed, Part
from yeto.exchange.releases.manifest import Entry, combined
from yeto.quant.awq import RECIPE, SCALES
from yeto.quant.files.checkpoint import COMPANIONS, CONFIG, INDEX
from yeto.quant.files.digest import content_digest
from yeto.store.base import Store

_NEEDED = (CONFIG, INDEX, "*.safetensors", RECIPE, f"{SCALES}/*.safetensors", *COMPANIONS)


class FolderSource(Part):
    name: str
    """A path, or a hub name."""
    on_hub: bool = False
    identity: str | None = None
    """The hub's commit, or the folder's fingerprint. None for a path that only the nodes have."""
    files: list[Entry] | None = None
    """Set once the launcher has put them in the store."""


def _files(folder: Path) -> dict[str, Path]:
    files = {file for pattern in _NEEDED for file in folder.glob(pattern) if file.is_file()}
    return {str(file.relative_to(folder)): file for file in sorted(files)}


def fingerprint(folder: Path) -> str:
    """From names, sizes and 64 samples of each file. It tells two checkpoints apart without reading terabytes."""
    digest = hashlib.sha256()
    for name, path in _files(folder).items():
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(f"{name}:{size}".encode())
            for offset in range(0, size, max(size // 64, 1 << 16)):
                digest.update(os.pread(file.fileno(), 1 << 16, offset))
    return digest.hexdigest()


def _key(file: Entry) -> str:
    return f"files/{file.digest}"


def upload_folder(store: Store, folder: Path) -> list[Entry]:
    """Files go by content, so every run in the store shares them."""

    def upload(name: str, path: Path) -> Entry:
        file = Entry(name=name, size=path.stat().st_size, digest=content_digest(path))
        if store.size(_key(file)) != file.size:
            store.upload(_key(file), path)
        return file

    files = _files(folder)
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(upload, files, files.values()))


def download_folder(store: Store, files: list[Entry], cache: Path) -> Path:
    """Nodes may share the cache. One fetches under a lock, and where a mount has no locks, each has its own scratch."""
    folder = cached_folder(files, cache)
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        for file in files:
            path = folder / file.name
            if not path.exists():
                _download_file(store, file, path)
    return folder


def _download_file(store: Store, file: Entry, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is the same at each try, so that a download that broke off can be resumed.
    unchecked = path.with_name(f"{path.name}.{socket.gethostname()}.unchecked")
    if not store.download(_key(file), unchecked) or content_digest(unchecked) != file.digest:
        unchecked.unlink(missing_ok=True)
        store.delete(_key(file))  # or the next launch would take it for whole
        raise Malformed(_key(file), f"({file.name}) is missing or damaged. Launch again, which sends it anew.")
    unchecked.replace(path)


def cached_folder(files: list[Entry], cache: Path) -> Path:
    return cache / combined(f"{file.name}:{file.digest}" for file in files)[:32]
