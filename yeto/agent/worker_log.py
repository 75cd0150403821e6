"""A worker's output, on its way from a file to the store."""

import codecs
import os
from pathlib import Path

from yeto.config.secrets import without_secrets
from yeto.exchange.logs import write_chunk
from yeto.exchange.run import Run

_CHUNK_BYTES = 1 << 20
_FILE_BYTES = 64 << 20


class WorkerLog:
    def __init__(self, path: Path, run: Run, island: str, node: str, incarnation: int) -> None:
        self.path = path
        self._run = run
        self._owner = (island, node, incarnation)
        self._shipped = self._chunks = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def tail(self) -> str:
        if not self.path.exists():
            return ""
        with self.path.open("rb") as log:
            log.seek(max(0, self.path.stat().st_size - 65536))
            return without_secrets(log.read().decode(errors="replace"), os.environ)

    def ship(self, still_running: bool) -> None:
        """Whole lines only while it runs, so that no secret is cut in two."""
        while True:
            with self.path.open("rb") as log:
                log.seek(self._shipped)
                data = log.read(_CHUNK_BYTES)
            if not data and self._shipped > _FILE_BYTES:
                os.truncate(self.path, 0)  # its writers append
                self._shipped = 0
            if still_running and (b"\n" in data or len(data) < _CHUNK_BYTES):
                data = data[: data.rfind(b"\n") + 1]
            if not data:
                return
            write_chunk(self._run, *self._owner, self._chunks, without_secrets(self._decoder.decode(data), os.environ))
            self._shipped = self._shipped + len(data)
            self._chunks = self._chunks + 1
