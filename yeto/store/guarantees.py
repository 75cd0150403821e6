"""Tests by behaviour what a store guarantees, since settings can't be trusted to say."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from yeto.store.base import Store, StoreError

MAX_CLOCK_SKEW_S = 600
"""Buckets refuse requests at 900 s."""


@dataclass(frozen=True)
class Guarantee:
    name: str
    problem: str | None
    warning: str | None = None


@contextlib.contextmanager
def scratch_folder(store: Store) -> Iterator[str]:
    folder = f"checks/{uuid.uuid4().hex}"
    yield folder
    for listed in store.objects(folder):
        store.delete(listed.key)


def _read_after_write(store: Store, folder: str) -> None:
    for content in (os.urandom(64), os.urandom(64)):
        store.put(f"{folder}/written", content)
        if store.get(f"{folder}/written") != content:
            raise StoreError(f"{store.url} did not return what was just written. Check for a cache or proxy before it.")


def _create_once(store: Store, folder: str) -> None:
    first, second = (store.create(f"{folder}/created", content) for content in (b"first", b"second"))
    store.delete(f"{folder}/created")
    if second or not first:
        raise StoreError(
            f"{store.url} let a key be created twice, so it cannot keep a run's journal in order. OSS does this in a "
            "bucket that has or once had versioning: use one that never had. Other servers must honour If-None-Match."
        )


def _one_winner(store: Store, folder: str) -> None:
    with ThreadPoolExecutor(8) as pool:
        winners = sum(pool.map(lambda racer: store.create(f"{folder}/raced", bytes([racer])), range(8)))
    if winners != 1:
        raise StoreError(f"{winners} of 8 racing creates won. Use a server whose conditional writes are atomic.")


def _listing_and_deleting(store: Store, folder: str) -> None:
    key = f"{folder}/listed/key"
    store.put(key, b"x")
    if store.objects(f"{folder}/listed") != [(key, 1)]:
        raise StoreError("A listing missed a new object. Use a store whose listings are consistent.")
    store.delete(key)
    if store.get(key) is not None:
        raise StoreError("A deleted object could still be read. Check for a cache before the store.")


def _large_files(store: Store, folder: str) -> None:
    content = os.urandom(1 << 20) * 65  # just over one part of the default size
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "up").write_bytes(content)
        store.upload(f"{folder}/large", Path(scratch, "up"))
        if (
            not store.download(f"{folder}/large", Path(scratch, "down"))
            or Path(scratch, "down").read_bytes() != content
        ):
            raise StoreError("A file that moved in parts came back changed. Check for a proxy that alters ranges.")


def _clock(store: Store, folder: str) -> None:
    offset = store.clock_offset()
    if abs(offset) > MAX_CLOCK_SKEW_S:
        raise StoreError(f"This machine's clock is {offset:+.0f} s from the store's. Set it.")


_CHECKS: dict[str, Callable[[Store, str], None]] = {
    "read after write": _read_after_write,
    "create only once": _create_once,
    "one winner of a race": _one_winner,
    "list and delete": _listing_and_deleting,
    "large files in parts": _large_files,
    "clock": _clock,
}


def require_journal_support(store: Store) -> None:
    """The quick part, which every launch runs."""
    with scratch_folder(store) as folder:
        _create_once(store, folder)


def check_guarantees(store: Store) -> list[Guarantee]:
    """Every check, unless the first fails: the rest would repeat its error."""
    results: list[Guarantee] = []
    with contextlib.suppress(StoreError), scratch_folder(store) as folder:
        for name, check in _CHECKS.items():
            try:
                check(store, folder)
                warning = versioning_warning(store) if check is _listing_and_deleting else None
                results.append(Guarantee(name, None, warning))
            except StoreError as error:
                results.append(Guarantee(name, str(error)))
                if len(results) == 1:
                    raise
    return results


def versioning_warning(store: Store) -> str | None:
    """A warning if the bucket keeps old versions, which is known only after a `put`."""
    if not store.keeps_versions:
        return None
    return (
        f"{store.url} keeps old versions, so pruning frees nothing and heartbeats pile up. "
        "Suspend its versioning, or add a lifecycle rule that expires noncurrent versions."
    )
