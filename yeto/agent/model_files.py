"""Finds a model on this node, or fetches it from its hub or from the store."""

import contextlib
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from yeto.errors import BadInput, YetoError
from yeto.exchange.nodes.folders import FolderSource, cached_folder, download_folder, fingerprint
from yeto.quant.hubs import download, modelscope
from yeto.quant.source import Source
from yeto.store.base import Store


class NoRoom(BadInput):
    """A file system is too small for the model."""


class HubFailed(YetoError):
    """The node could not download the model. The launcher can still send the files through the store."""


def _hub_answers(name: str) -> bool:
    """Whether the hub answers quickly. Where packets vanish, the hub's own client would wait for minutes."""
    if any(os.environ.get(variable) for variable in ("HTTPS_PROXY", "https_proxy")):
        return True
    url = urlsplit(download.endpoint(name))
    try:
        socket.create_connection((url.hostname, url.port or (80 if url.scheme == "http" else 443)), timeout=3).close()
    except OSError:
        return False
    return True


def _existing(folder: Path) -> Path:
    return next(candidate for candidate in (folder, *folder.parents) if candidate.exists())


class ModelFinder:
    def __init__(self, open_store: Callable[[], Store], work_dir: Path, *, reserved_bytes: int | None = None) -> None:
        """`reserved_bytes` are those that the run needs in `work_dir` besides. With None, no room is checked."""
        self._open_store = open_store
        self._work_dir = work_dir
        self._reserved_bytes = reserved_bytes

    def find(self, source: FolderSource, *, downloads: bool = True, expected_bytes: int = 0) -> Path | None:
        if source.files is not None:
            cache = self._work_dir / "models"
            folder = cached_folder(source.files, cache)
            self._require_room(cache, sum(file.size for file in source.files if not (folder / file.name).exists()))
            return download_folder(self._open_store(), source.files, cache)
        if source.on_hub:
            return self._from_hub(source, downloads, expected_bytes)
        path = Path(source.name)
        return path if os.access(path, os.R_OK) and source.identity in (None, fingerprint(path)) else None

    def _from_hub(self, source: FolderSource, downloads: bool, expected_bytes: int) -> Path | None:
        cache = self._hub_cache(source.name)
        for known_cache in (None, cache):
            with contextlib.suppress(YetoError, ImportError):
                return self._fetch(source, known_cache, offline=True)
        self._require_room(cache, expected_bytes)
        if not downloads:
            return None
        if os.environ.get("HF_HUB_OFFLINE") == "1" or not _hub_answers(source.name):
            raise HubFailed(f"It does not reach {download.endpoint(source.name)}.")
        try:
            return self._fetch(source, cache, offline=False)
        except (YetoError, ImportError) as error:
            raise HubFailed(str(error)) from None

    def _hub_cache(self, name: str) -> Path:
        """The folder for downloads: under `work_dir` unless the node names another, since a home is often small."""
        if modelscope.NAME.fullmatch(name):
            return modelscope.default_cache() if os.environ.get("MODELSCOPE_CACHE") else self._work_dir / "modelscope"
        home = Path(os.environ.get("HF_HOME") or self._work_dir / "huggingface").expanduser()
        os.environ.setdefault("HF_XET_CACHE", str(home / "xet"))
        return Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser()

    @staticmethod
    def _fetch(source: FolderSource, cache: Path | None, *, offline: bool) -> Path:
        folder = download.fetch(source.name, source.identity, cache=cache, offline=offline)
        Source.open(folder)  # a cache may hold only part of it
        return folder

    def _require_room(self, folder: Path, size: int) -> None:
        if self._reserved_bytes is None or not size:
            return
        place = _existing(folder)
        if place.stat().st_dev == _existing(self._work_dir).stat().st_dev:
            size += self._reserved_bytes
        free = shutil.disk_usage(place).free
        if free < size:
            raise NoRoom(
                f"{folder} has {free / 2**30:.1f} GiB of free disk, and the run with its model needs "
                f"{size / 2**30:.1f}. Free some, change `work_dir`, or set HF_HOME under `env`."
            )
