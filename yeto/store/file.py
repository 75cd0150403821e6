"""A store in a folder, which may be a shared mount."""

import contextlib
import errno
import os
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from yeto.atomic import replacing
from yeto.store.base import Listed, Store, StoreError, checked_key
from yeto.store.retries import Passing, Patience, Waiting

T = TypeVar("T")

MARKER = ".yeto-store"
_UNFINISHED = ".unfinished-"
_PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN)
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _revalidate(folder: Path) -> None:
    """NFS remembers for up to a minute that a name is absent. Opening its folder makes the client ask again."""
    for candidate in (folder, *folder.parents):
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(candidate, os.O_RDONLY))
            return


def _unless_missing(path: Path, read: Callable[[Path], T]) -> T | None:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        return read(path)
    _revalidate(path.parent)
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        return read(path)
    return None


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _files_below(folder: Path) -> list[Path]:
    walk = os.walk(folder, onerror=_raise_unless_missing)
    return [Path(parent, name) for parent, _, names in walk for name in names if name != MARKER]


class FileStore(Store):
    poll_seconds = 0.05

    def __init__(self, root: Path, patience: float = 0, waiting: Waiting | None = None) -> None:
        self.root = root
        self.url = f"file://{root}"
        self._patience = Patience(patience, waiting)
        self._offset: float | None = None
        # A run's processes start only after the launch has marked the store.
        self._is_marked = waiting is not None or os.path.exists(root / MARKER)

    def mark(self) -> None:
        if not os.path.exists(self.root / MARKER):
            self.put(MARKER, b'{"format_version": 1}')
        self._is_marked = True

    def _require_mounted(self) -> None:
        if self._is_marked and _unless_missing(self.root / MARKER, Path.stat) is None:
            raise Passing(f"The store {self.url} is away: the folder has lost its file {MARKER}. Mount it again.")

    def with_path(self, action: str, key: str, work: Callable[[Path], T]) -> T:
        """Run `work` on the key's path. What it read or wrote counts only if the mount was there all through."""
        path = self.root / checked_key(key) if key else self.root

        def attempt() -> T:
            try:
                self._require_mounted()
                result = work(path)
                self._require_mounted()
                return result
            except OSError as error:
                kind = Passing if error.errno in _PASSING_ERRORS else StoreError
                raise kind(
                    f"The store {self.url} cannot be {action} at {key or '/'}: {error.strerror or error}. "
                    "Check the folder, its permissions and its free space."
                ) from None

        return self._patience.keep_trying(attempt)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)

    def write_file(self, key: str, write: Callable[[Path], object], *, durable: bool = True) -> None:
        """`write` fills a scratch file beside the key's own, so that no reader sees half an object."""
        self._publish(key, write, Path.replace, durable)

    def _publish(
        self, key: str, write: Callable[[Path], object], move: Callable[[Path, Path], T], durable: bool = True
    ) -> T:
        def work(path: Path) -> T:
            self._make_folder(path.parent)
            scratch = path.with_name(_UNFINISHED + uuid.uuid4().hex)
            try:
                write(scratch)
                if durable:
                    _sync(scratch)
                result = move(scratch, path)
            finally:
                scratch.unlink(missing_ok=True)
            if durable:
                _sync(path.parent)
            return result

        return self.with_path("written", checked_key(key), work)

    def make_durable(self, key: str) -> None:
        self.with_path("written", key, _sync)
        self.with_path("written", key, lambda path: _sync(path.parent))

    def get_with_age(self, key: str) -> tuple[bytes, float] | None:
        def read(path: Path) -> tuple[bytes, float]:
            with path.open("rb") as file:
                return file.read(), time.time() - (self._offset or 0) - os.fstat(file.fileno()).st_mtime

        return self.with_path("read", key, lambda path: _unless_missing(path, read))

    def size(self, key: str) -> int | None:
        def measure(path: Path) -> int | None:
            return None if path.is_dir() else path.stat().st_size

        return self.with_path("read", key, lambda path: _unless_missing(path, measure))

    def put(self, key: str, data: bytes) -> None:
        self.write_file(key, lambda scratch: scratch.write_bytes(data))

    def put_transient(self, key: str, data: bytes) -> None:
        self.write_file(key, lambda scratch: scratch.write_bytes(data), durable=False)

    def _create(self, key: str, data: bytes) -> bool:
        return self._publish(key, lambda scratch: scratch.write_bytes(data), self._link)

    def _link(self, scratch: Path, path: Path) -> bool:
        try:
            os.link(scratch, path)  # atomic on NFS too, unlike O_EXCL followed by a write
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            raise StoreError(
                f"The store {self.url} has no hard links, which a run's journal needs. "
                "If that folder is a mounted bucket, name the bucket itself, as s3:// or oss://."
            ) from None
        return True

    def delete(self, key: str) -> None:
        self.with_path("written", key, lambda path: path.unlink(missing_ok=True))

    def objects(self, folder: str) -> list[Listed]:
        def list_files(path: Path) -> list[Listed]:
            listing = []
            for file in _files_below(path):
                with contextlib.suppress(FileNotFoundError):  # it was deleted meanwhile
                    if not file.name.startswith(_UNFINISHED):
                        listing.append(Listed(str(file.relative_to(self.root)), file.stat().st_size))
            return sorted(listing)

        return self.with_path("read", folder, list_files)

    def folders(self, folder: str) -> list[str]:
        def list_folders(path: Path) -> list[str]:
            inside = [child for child in path.iterdir() if child.is_dir()] if path.is_dir() else []
            return sorted(child.name for child in inside if any(names for _, _, names in os.walk(child)))

        return self.with_path("read", folder, list_folders)

    def upload(self, key: str, source: Path) -> None:
        self.write_file(key, lambda scratch: shutil.copyfile(source, scratch))

    def download(self, key: str, destination: Path) -> bool:
        def copy(path: Path) -> bool:
            if _unless_missing(path, Path.stat) is None:
                return False
            with replacing(destination) as scratch:
                shutil.copyfile(path, scratch)
            return True

        return self.with_path("read", key, copy)

    def copy_from(self, source: Store, source_key: str, key: str) -> bool:
        if source.size(source_key) is None:
            return False
        self.write_file(key, lambda scratch: source.download(source_key, scratch))
        return True

    def abort_uploads(self, folder: str) -> int:
        def remove_unfinished(path: Path) -> int:
            unfinished = [file for file in _files_below(path) if file.name.startswith(_UNFINISHED)]
            for file in unfinished:
                file.unlink(missing_ok=True)
            return len(unfinished)

        return self.with_path("written", folder, remove_unfinished)

    def clock_offset(self) -> float:
        """A file server stamps files by its own clock."""
        if self._offset is None:
            probe = self.root / (_UNFINISHED + uuid.uuid4().hex)
            try:
                self._require_mounted()
                probe.touch()
                self._offset = time.time() - probe.stat().st_mtime
                probe.unlink()
            except OSError:  # a read-only mount
                self._offset = 0.0
        return self._offset

    def calibrate_ages(self) -> None:
        self.clock_offset()
