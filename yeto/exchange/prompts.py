"""A run's rows, stored once in chunks, and the order in which they are granted."""

import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yeto.exchange.entries import Dataset
from yeto.exchange.records import Part, Record, require
from yeto.exchange.run import Run

CHUNK_ROWS = 256


class Row(Part):
    messages: list[dict[str, str]]
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]


class _Chunk(Record):
    rows: list[Row]


class EncodedRows:
    """Rows as they will be stored. Bytes take a fraction of the memory of the objects."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.chunks: list[bytes] = []
        count, pending = 0, []
        for row in rows:
            count += 1
            pending.append(row)
            if len(pending) == CHUNK_ROWS:
                self.chunks.append(_Chunk(rows=pending).encode())
                pending = []
        self.chunks += [_Chunk(rows=pending).encode()] if pending else []
        digest = hashlib.sha256()
        for chunk in self.chunks:
            digest.update(chunk)
        self.dataset = Dataset(digest=digest.hexdigest(), rows=count)

    def first(self) -> Row:
        return _Chunk.model_validate_json(self.chunks[0]).rows[0]

    def upload(self, run: Run) -> None:
        keys = [_chunk_key(run, self.dataset, number) for number in range(len(self.chunks))]
        if run.store.size(keys[-1]) is None:  # the last one goes last, and so vouches for the rest
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(run.store.put, keys[:-1], self.chunks))
            run.store.put(keys[-1], self.chunks[-1])


def _chunk_key(run: Run, dataset: Dataset, number: int) -> str:
    return f"{run.folder}/data/{dataset.digest}/{number:010d}"


class StoredRows:
    def __init__(self, run: Run, dataset: Dataset) -> None:
        self._chunk = functools.lru_cache(256)(
            lambda number: require(_Chunk, run.store, _chunk_key(run, dataset, number))
        )

    def __getitem__(self, row: int) -> Row:
        return self._chunk(row // CHUNK_ROWS).rows[row % CHUNK_ROWS]


@functools.lru_cache(2)
def _shuffled(rows: int, seed: int, epoch: int) -> NDArray[Any]:
    # RandomState's stream is frozen, so every version of numpy gives the same order.
    return np.random.RandomState([seed, epoch]).permutation(rows)


def place_of(prompt: int, rows: int, seed: int) -> tuple[int, int]:
    """The epoch and the row of the run's `prompt`th prompt."""
    epoch, position = divmod(prompt, rows)
    return epoch, int(_shuffled(rows, seed, epoch)[position])
