"""A store in a folder, which may be a shared mount."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from yeto.store.base import Listed, Store, StoreError, checked_key

_UNFINISHED = ".unfinished-"


class FileStore(Store):
    poll_seconds = 0.05

    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = f"file://{root}"
        self._offset: float | None = None

    @contextlib.contextmanager
    def _reporting(self, action: str, key: str) -> Iterator[Path]:
        try:
            yield self.root / checked_key(key) if key else self.root
        except OSError as error:
            raise StoreError(
                f"The store {self.url} cannot be {action} at {key or '/'}: {error.strerror}. "
                "Check the folder, its permissions and its free space."
            ) from None

    @contextlib.contextmanager
    def _staged(self, key: str) -> Iterator[tuple[Path, Path]]:
        """A scratch file beside the key's own, so that no reader sees half an object."""
        with self._reporting("written", key) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = path.with_name(_UNFINISHED + uuid.uuid4().hex)
            try:
                yield scratch, path
            finally:
                scratch.unlink(missing_ok=True)

    def get_with_age(self, key: str) -> tuple[bytes, float] | None:
        with self._reporting("read", key) as path:
            try:
                with path.open("rb") as file:
                    return file.read(), time.time() - (self._offset or 0) - os.fstat(file.fileno()).st_mtime
            except (FileNotFoundError, IsADirectoryError):
                return None

    def size(self, key: str) -> int | None:
        with self._reporting("read", key) as path:
            try:
                return path.stat().st_size if path.is_file() else None
            except FileNotFoundError:
                return None

    def put(self, key: str, data: bytes) -> None:
        with self._staged(key) as (scratch, path):
            scratch.write_bytes(data)
            scratch.replace(path)

    def _create(self, key: str, data: bytes) -> bool:
        with self._staged(key) as (scratch, path):
            with scratch.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # a key that can never be rewritten must not come back empty after a crash
            try:
                os.link(scratch, path)  # atomic on NFS too, unlike O_EXCL followed by a write
            except FileExistsError:
                return False
            return True

    def delete(self, key: str) -> None:
        with self._reporting("written", key) as path:
            path.unlink(missing_ok=True)

    def _files(self, folder: str) -> Iterator[Path]:
        with self._reporting("read", folder) as path:
            for parent, _, names in os.walk(path):
                yield from (Path(parent, name) for name in names)

    def objects(self, folder: str) -> list[Listed]:
        keys = (
            str(file.relative_to(self.root)) for file in self._files(folder) if not file.name.startswith(_UNFINISHED)
        )
        sizes = {key: self.size(key) for key in keys}  # None for a file that was deleted meanwhile
        return sorted(Listed(key, size) for key, size in sizes.items() if size is not None)

    def folders(self, folder: str) -> list[str]:
        with self._reporting("read", folder) as path:
            inside = [child for child in path.iterdir() if child.is_dir()] if path.is_dir() else []
            return sorted(child.name for child in inside if any(names for _, _, names in os.walk(child)))

    def upload(self, key: str, source: Path) -> None:
        with self._staged(key) as (scratch, path):
            shutil.copyfile(source, scratch)
            scratch.replace(path)

    def download(self, key: str, destination: Path) -> bool:
        partial = destination.with_name(destination.name + ".partial")
        with self._reporting("read", key) as path:
            try:
                shutil.copyfile(path, partial)
            except FileNotFoundError:
                if path.exists():
                    raise
                return False
            partial.replace(destination)
            return True

    def abort_uploads(self, folder: str) -> int:
        unfinished = [file for file in self._files(folder) if file.name.startswith(_UNFINISHED)]
        for file in unfinished:
            file.unlink(missing_ok=True)
        return len(unfinished)

    def clock_offset(self) -> float:
        """A file server stamps files by its own clock."""
        if self._offset is None:
            probe = self.root / (_UNFINISHED + uuid.uuid4().hex)
            try:
                probe.touch()
                self._offset = time.time() - probe.stat().st_mtime
                probe.unlink()
            except OSError:  # a read-only mount
                self._offset = 0.0
        return self._offset

    def calibrate_ages(self) -> None:
        self.clock_offset()
