"""A worker's output, on its way from a file to the store."""

import codecs
import os
from pathlib import Path

from yeto.config.secret_options import option_secrets
from yeto.config.secrets import remember, secrets_in, secrets_in_arguments, without_secrets
from yeto.exchange.nodes.assignment import Assignment
from yeto.exchange.nodes.logs import write_chunk
from yeto.exchange.run import Run

_CHUNK_BYTES = 1 << 20
_FILE_BYTES = 64 << 20


def remember_secrets_of(assignment: Assignment) -> None:
    """Remember the secrets that the node's workers, their engines or users' code could print."""
    remember(secrets_in(os.environ) | option_secrets(os.environ))
    for plan in assignment.workers:
        for command in (plan, *plan.engines):
            remember(secrets_in(command.env) | secrets_in_arguments(command.argv))


def mask_file(path: Path) -> None:
    path.write_bytes(without_secrets(path.read_bytes().decode(errors="replace")).encode())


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
            return without_secrets(log.read().decode(errors="replace"))

    def mask(self) -> None:
        """Mask the file itself, once its worker has ended and all of it is shipped."""
        mask_file(self.path)
        self._shipped = self.path.stat().st_size

    def ship(self, still_running: bool) -> None:
        """Send the new output to the store.

        While the worker runs, only whole lines go, so that no secret is cut in two.
        """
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
            write_chunk(self._run, *self._owner, self._chunks, without_secrets(self._decoder.decode(data)))
            self._shipped = self._shipped + len(data)
            self._chunks = self._chunks + 1
