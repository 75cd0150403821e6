"""Workers' output, in numbered chunks, so that it outlives their nodes."""

import time

from yeto.config.nodes import slug
from yeto.exchange.records import Record, require
from yeto.exchange.run import Run

KEPT_CHUNKS = 10_000
"""Of each worker."""


class LogChunk(Record):
    island: str
    node: str
    time: float
    text: str


def log_folder(run: Run, island: str, node: str, incarnation: int) -> str:
    return f"{run.folder}/logs/{incarnation:010d}/{slug(island)}/{slug(node)}"


def write_chunk(run: Run, island: str, node: str, incarnation: int, number: int, text: str) -> None:
    chunk = LogChunk(island=island, node=node, time=time.time(), text=text)
    run.store.put_transient(f"{log_folder(run, island, node, incarnation)}/{number:010d}", chunk.encode())
    if number >= KEPT_CHUNKS:
        run.store.delete(f"{log_folder(run, island, node, incarnation)}/{number - KEPT_CHUNKS:010d}")


def chunk_keys(run: Run, island: str | None = None) -> list[str]:
    keys = (listed.key for listed in run.store.objects(f"{run.folder}/logs"))
    return [key for key in keys if island is None or key.split("/")[-3] == slug(island)]


def read_chunk(run: Run, key: str) -> LogChunk:
    return require(LogChunk, run.store, key)
