"""The interface of every store. It promises no more than OSS does: create-if-absent, and reads that see writes."""

import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from yeto.errors import YetoError, quoted


class StoreError(YetoError):
    """The store refused a request, or stayed out of reach through every retry."""

    is_final = False


class Listed(NamedTuple):
    key: str
    size: int


def is_relative_path(path: str) -> bool:
    """Whether `path` stays inside whatever folder it is joined to."""
    return not {"", ".", ".."} & set(path.split("/")) and "\0" not in path and "\\" not in path


def checked_key(key: str) -> str:
    if not is_relative_path(key):
        raise StoreError(f"The key {quoted(key)} would leave its folder.")
    return key


class Store(ABC):
    """Keys are paths with `/`. A folder is given without its last slash, and `""` is the root."""

    url: str
    poll_seconds = 0.25
    """A pause between two looks for a key that is expected."""
    keeps_versions = False
    """Whether a write has shown that overwritten and deleted objects stay."""

    @abstractmethod
    def get_with_age(self, key: str) -> tuple[bytes, float] | None:
        """The object, and the seconds since it was written by the store's own clock. None if it is missing."""

    def get(self, key: str) -> bytes | None:
        with_age = self.get_with_age(key)
        return None if with_age is None else with_age[0]

    @abstractmethod
    def size(self, key: str) -> int | None:
        """None if the object is missing."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write atomically and durably, over whatever was there."""

    def put_transient(self, key: str, data: bytes) -> None:
        """`put` for what a power cut may take, so that it need not wait for a busy disk."""
        self.put(key, data)

    @abstractmethod
    def _create(self, key: str, data: bytes) -> bool: ...

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists, and say whether `data` is what it now holds.

        A refusal may answer the retry of our own write, whose reply was lost. So rivals must put a nonce in `data`.
        """
        return self._create(key, data) or self.get(key) == data

    @abstractmethod
    def delete(self, key: str) -> None:
        """A missing key is no error."""

    @abstractmethod
    def objects(self, folder: str) -> list[Listed]:
        """Every object below `folder`, in the order of their keys."""

    @abstractmethod
    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly in `folder`, in order."""

    @abstractmethod
    def upload(self, key: str, source: Path) -> None:
        """`put` for a file of any size."""

    @abstractmethod
    def download(self, key: str, destination: Path) -> bool:
        """`get` for a file of any size. False if it is missing. `destination` appears only once it is whole."""

    @abstractmethod
    def abort_uploads(self, folder: str) -> int:
        """Discard the unfinished uploads below `folder`, which no writer may still be using. Returns their number."""

    def clock_offset(self) -> float:
        """The seconds by which this machine's clock is ahead of the store's."""
        return 0.0

    def calibrate_ages(self) -> None:  # noqa: B027  (a bucket's reply states its own time, and needs none)
        """Call before relying on the ages that `get_with_age` gives."""

    def copy_from(self, source: "Store", source_key: str, key: str) -> bool:
        """False if the object is missing."""
        with tempfile.TemporaryDirectory(prefix="yeto-copy-") as scratch:
            file = Path(scratch, "object")
            if not source.download(source_key, file):
                return False
            self.upload(key, file)
            return True

    def mark(self) -> None:  # noqa: B027  (a bucket cannot be unmounted)
        """Leave a sign by which the store can be told from its empty mount point."""
