"""One island's worker on this node: its process, its log and its progress."""

import codecs
import os
import re
import signal
import subprocess

from yeto.errors import last_lines
from yeto.exchange.assignment import INCARNATION_VARIABLE, ISLAND_VARIABLE, ProgressFile, WorkerPlan, island_folder
from yeto.exchange.heartbeats import Worker
from yeto.exchange.logs import write_chunk
from yeto.exchange.run import Run
from yeto.processes import living_descendants

_CHUNK_BYTES = 1 << 20
_SECRET_NAME = re.compile(r"SECRET|TOKEN$|PASSWORD|ACCESS_KEY|API_KEY", re.IGNORECASE)
# What torchrun adds after a worker's own last words.
_TORCHRUN_EPILOGUE = re.compile(r"^[WE]\d{4} .*torch/distributed/elastic", re.MULTILINE)


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return text


class Child:
    def __init__(self, plan: WorkerPlan, incarnation: int, run: Run, node: str) -> None:
        self.plan, self.incarnation, self.run, self.node = plan, incarnation, run, node
        self.folder = island_folder(incarnation)
        self.process: subprocess.Popen[bytes] | None = None
        self._log = self.folder / "worker.log"
        self._shipped = self._chunks = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        if self.folder.exists():  # an agent before this one started it, and the supervisor has swept it
            return
        self.folder.mkdir()
        own = {ISLAND_VARIABLE: plan.island, INCARNATION_VARIABLE: str(incarnation), "PYTHONUNBUFFERED": "1"}
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                plan.filled(incarnation=incarnation),
                env=os.environ | plan.env | own,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def report(self) -> Worker:
        own = (
            [self.process.pid, *(each.pid for each in living_descendants(self.process.pid))]
            if self.process and self.is_running
            else []
        )
        return Worker(incarnation=self.incarnation, pids=own, progress=ProgressFile(self.incarnation).read())

    def obituary(self) -> str:
        status = self.process.returncode if self.process else None
        how = (
            "lost its agent"
            if status is None
            else f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        with self._log.open("ab+") as log:
            log.seek(max(0, log.tell() - 65536))
            text = _without_secrets(log.read().decode(errors="replace"))
        if epilogue := _TORCHRUN_EPILOGUE.search(text):
            cause = re.search(r"failed \(exitcode: .*?\(pid: \d+\)", text)
            text = text[: epilogue.start()] + (f"torchrun: a rank {cause[0]}" if cause else "")
        return (
            f"The worker of {self.plan.island} on {self.node} {how}. Its log ends:\n{last_lines(text) or '(nothing)'}"
        )

    def ship_log(self) -> None:
        """Whole lines only while it runs, so that no secret is cut in two."""
        while self.process:
            with self._log.open("rb") as log:
                log.seek(self._shipped)
                data = log.read(_CHUNK_BYTES)
            if self.is_running and (b"\n" in data or len(data) < _CHUNK_BYTES):
                data = data[: data.rfind(b"\n") + 1]
            if not data:
                return
            write_chunk(
                self.run,
                self.plan.island,
                self.node,
                self.incarnation,
                self._chunks,
                _without_secrets(self._decoder.decode(data)),
            )
            self._shipped, self._chunks = self._shipped + len(data), self._chunks + 1
