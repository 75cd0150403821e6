"""A run's logs, merged in the order in which they were shipped."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from yeto.exchange.logs import chunk_keys, read_chunk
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
            chunks = sorted(pool.map(lambda key: read_chunk(self.run, key), keys), key=lambda chunk: chunk.time)
        return [Line(chunk.island, chunk.node, text) for chunk in chunks for text in chunk.text.splitlines()]
