"""One island's worker on this node: its processes, and whether they have died or hang."""

import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable

import psutil

from yeto.agent.standby import LOG_FILE, Standby, start_worker
from yeto.agent.worker_log import WorkerLog
from yeto.errors import last_lines
from yeto.exchange.journal.entries import Fault
from yeto.exchange.nodes.assignment import (
    INCARNATION_VARIABLE,
    TROUBLE_FILE,
    ProgressFile,
    WorkerPlan,
    island_folder,
    last_tick,
)
from yeto.exchange.nodes.heartbeats import Worker
from yeto.exchange.run import Run
from yeto.hardware.failures import diagnose, diagnose_exit
from yeto.processes import FINAL_WORD, RETRY_WORD, STACK_SIGNAL, kill_all, let_clean_up, living_descendants
from yeto.store.base import StoreError

START_PATIENCE_S = 3600
"""Before its first sign of life, a worker may be reading hundreds of gigabytes."""
_FOLLOW_ON_DELAY_S = 5
"""A peer's timeout waits so long, for the agent that saw the real cause to append it."""
# What torchrun adds after a worker's own last words.
_TORCHRUN_EPILOGUE = re.compile(r"^[WE]\d{4} .*torch/distributed/elastic", re.MULTILINE)


def _tree(process: subprocess.Popen[bytes] | None) -> list[int]:
    if not process or process.poll() is not None:
        return []
    return [process.pid, *(child.pid for child in living_descendants(process.pid))]


class WorkerProcess:
    def __init__(
        self, plan: WorkerPlan, argv: list[str], incarnation: int, run: Run, node: str, standby: Standby | None = None
    ) -> None:
        self.plan = plan
        self.incarnation = incarnation
        self.node = node
        self.folder = island_folder(incarnation)
        self.log = WorkerLog(self.folder / LOG_FILE, run, plan.island, node, incarnation)
        self.process: subprocess.Popen[bytes] | None = None
        self.mark = standby.mark if standby else str(incarnation)
        """What its processes have in INCARNATION_VARIABLE."""
        self._ready_at: float | None = None
        self._tick = last_tick(incarnation)
        self._ticked_at = time.monotonic()
        self._trouble_stamp = 0
        self._fault: tuple[Fault, float] | None = None
        self._dismissed_at: float | None = None
        self._never_started = "lost its agent"
        if self.folder.exists():  # an agent before this one started it, and the supervisor has swept it
            return
        try:
            if standby:
                standby.promote(self.folder, incarnation)
            self.process = standby.process if standby else start_worker(plan, argv, self.folder, self.mark)
        except OSError as error:
            self._never_started = f"could not be started: {error}"

    def new_store_trouble(self) -> str | None:
        """Why the worker has waited for the store since the last look, if it has. That wait is no hang."""
        file = self.folder / TROUBLE_FILE
        with contextlib.suppress(OSError):
            stamp = file.stat().st_mtime_ns
            if stamp != self._trouble_stamp:
                self._trouble_stamp = stamp
                self.excuse()
                return file.read_text(encoding="utf-8")
        return None

    def blame_store(self, cause: str, seconds: float) -> None:
        """Record the store as the worker's fault, before its node agent ends it to free the cards."""
        what = f"The worker of {self.plan.island} on {self.node} was ended after {seconds:.0f} s without the store."
        self._fault = Fault(node=self.node, what=what, kind="store", remedy=cause), time.monotonic()

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def report(self) -> Worker:
        return Worker(
            incarnation=self.incarnation, pids=_tree(self.process), progress=ProgressFile(self.incarnation).read()
        )

    def seconds_ready(self) -> float:
        """The time since this method first found the worker ready, and 0 until then."""
        if self._ready_at is None and ProgressFile(self.incarnation).read().ready:
            self._ready_at = time.monotonic()
        return 0 if self._ready_at is None else time.monotonic() - self._ready_at

    def ship_log(self) -> None:
        if self.process:
            self.log.ship(self.is_running)

    def excuse(self) -> None:
        """Forgive the worker the time in which the store was away."""
        self._ticked_at = time.monotonic()

    def fault(self, hang_s: float) -> Fault | None:
        """The worker's fault, if any. Status 0 is none, as a trainer's other nodes end just before its first one."""
        now = time.monotonic()
        tick = last_tick(self.incarnation)
        if tick != self._tick:
            self._tick = tick
            self._ticked_at = now
        if self._fault is None:
            if not self.is_running and (not self.process or self.process.returncode):
                self._fault = self._exit_fault(), now
            elif self.is_running and now - self._ticked_at > (hang_s if tick else max(hang_s, START_PATIENCE_S)):
                self._fault = self._hang(now - self._ticked_at), now
        if self._fault and (self._fault[0].kind != "follow-on" or now - self._fault[1] > _FOLLOW_ON_DELAY_S):
            return self._fault[0]
        return None

    def _hang(self, seconds: float) -> Fault:
        stopped = []
        for pid in _tree(self.process):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                words = process.cmdline()
                if process.status() == psutil.STATUS_STOPPED:
                    rank = process.environ().get("RANK")
                    stopped.append(f"rank {rank}" if rank else f"process {pid}")
                    process.kill()  # or its peers' grace time would be spent waiting for it
                elif {"yeto.trainer", "yeto.sampler"} & set(words) and "torch.distributed.run" not in words:
                    process.send_signal(STACK_SIGNAL)
        time.sleep(0.5)
        what = f"The worker of {self.plan.island} on {self.node} made no progress for {seconds:.0f} s"
        what += f", and its {', '.join(stopped)} is stopped." if stopped else "."
        return Fault(node=self.node, what=what, kind="hang", remedy="`yeto rl logs` has the stacks of its threads.")

    def _exit_fault(self) -> Fault:
        """Describe how the worker ended, from its exit status and its log."""
        status = self.process.returncode if self.process else None
        text = self.log.tail()
        how = self._never_started if status is None else f"exited with status {status}"
        epilogue = _TORCHRUN_EPILOGUE.search(text)
        if epilogue:
            first_failure = re.search(r"Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)", text, re.DOTALL)
            text = text[: epilogue.start()]
            if first_failure:
                status = int(first_failure[2])
                how = f"lost rank {first_failure[1]}, which exited with status {status}"
        if status and status < 0:
            how = how.replace(f"exited with status {status}", f"was killed by {signal.Signals(-status).name}")

        recent = "" if status in (None, -signal.SIGKILL) else last_lines(text, 80)
        disk_is_full = shutil.disk_usage(self.folder.parent).free < 1 << 20  # then the log could not say it
        signature = diagnose(os.strerror(errno.ENOSPC)) if disk_is_full else diagnose_exit(recent, status)
        kind = signature.kind if signature else "crash"
        # A worker's own verdict stands above a signature in the lines that it quotes. The last verdict is the worker's,
        # since an engine's comes before its sampler's.
        verdicts = re.findall(rf"^\S+ ({FINAL_WORD}: |{RETRY_WORD}: |crashed:)", recent, re.MULTILINE)
        verdict = verdicts[-1] if verdicts and status == 1 else ""
        if verdict.startswith(FINAL_WORD):
            kind = "config"
        elif verdict.startswith(RETRY_WORD) and kind == "config":
            signature = None
            kind = "crash"
        return Fault(
            node=self.node,
            what=f"The worker of {self.plan.island} on {self.node} {how}.",
            kind=kind,
            remedy=str(signature) if signature and str(signature) not in recent else "",
            log=last_lines(text),
        )

    def is_leaving(self, grace_s: float) -> bool:
        """Whether the worker is still using its grace time. The first call sends SIGTERM."""
        if self.process and self._dismissed_at is None:
            self._dismissed_at = time.monotonic()
            self.process.terminate()
        return self.is_running and time.monotonic() - (self._dismissed_at or 0) < grace_s

    def remove(self, others: Iterable["WorkerProcess | Standby"]) -> None:
        """Kill all that is below the node agent and is not another worker's, since an orphan shows no parent."""
        others = list(others)
        spared = {pid for other in others for pid in _tree(other.process)}
        marks = {other.mark for other in others}

        def is_ours(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.Error):
                return process.pid not in spared and process.environ().get(INCARNATION_VARIABLE) not in marks
            return False

        let_clean_up(list(filter(is_ours, living_descendants(os.getpid()))))
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and (leftovers := list(filter(is_ours, living_descendants(os.getpid())))):
            kill_all(leftovers)
            if self.process:
                self.process.poll()
            psutil.wait_procs(leftovers, timeout=0.2)
        with contextlib.suppress(StoreError):
            self.ship_log()
        shutil.rmtree(self.folder, ignore_errors=True)
