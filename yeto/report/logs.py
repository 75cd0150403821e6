"""A run's logs, merged in the order in which they were shipped."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from yeto.exchange.nodes.logs import LogChunk, chunk_keys, read_chunk
from yeto.exchange.records import Malformed
from yeto.exchange.run import Run


@dataclass(frozen=True)
class Line:
    island: str
    node: str
    text: str


class LogReader:
    def __init__(self, run: Run, island: str | None) -> None:
        self.run = run
        self.island = island
        self._seen: set[str] = set()

    def new_lines(self) -> list[Line]:
        keys = [key for key in chunk_keys(self.run, self.island) if key not in self._seen]
        self._seen.update(keys)
        with ThreadPoolExecutor(16) as pool:
            chunks = sorted(pool.map(self._read, keys), key=lambda chunk: chunk.time)
        return [Line(chunk.island, chunk.node, text) for chunk in chunks for text in chunk.text.splitlines()]

    def _read(self, key: str) -> LogChunk:
        try:
            return read_chunk(self.run, key)
        except Malformed as damage:
            island, node = key.split("/")[-3:-1]
            return LogChunk(island=island, node=node, time=0, text=f"(a part of this log is lost: {damage})")
