"""Measures a store from this machine."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from yeto.store.base import Store
from yeto.store.guarantees import scratch_folder

_SMALL_REQUESTS = 20


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(store: Store, mebibytes: int) -> dict[str, float]:
    with scratch_folder(store) as folder, tempfile.TemporaryDirectory() as scratch:
        keys = iter(f"{folder}/{number:04d}" for number in range(_SMALL_REQUESTS))
        small: dict[str, Callable[[], object]] = {
            "create_ms": lambda: store.create(next(keys), bytes(1024)),
            "get_ms": lambda: store.get(f"{folder}/0000"),
            "get_missing_ms": lambda: store.get(f"{folder}/missing"),
        }
        results = {
            name: 1000 * statistics.median(_seconds(call) for _ in range(_SMALL_REQUESTS))
            for name, call in small.items()
        }
        with Path(scratch, "up").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(mebibytes))
        megabytes = mebibytes * 2**20 / 1e6
        results["upload_mb_per_s"] = megabytes / _seconds(lambda: store.upload(f"{folder}/large", Path(scratch, "up")))
        results["download_mb_per_s"] = megabytes / _seconds(
            lambda: store.download(f"{folder}/large", Path(scratch, "down"))
        )
    return results
