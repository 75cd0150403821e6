"""The Slurm job that the launcher is in: its nodes, and its time limit."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

from yeto.config.nodes import Inventory
from yeto.errors import BadInput, YetoError, last_lines, some
from yeto.exchange.journal.journal import Journal

_LEAVING_S = 30
"""Besides the last checkpoint, for the node agents to end their workers."""
_ASK_EVERY_S = 60
"""An administrator may change the limit."""


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def _ask(*command: str) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise YetoError(f"{command[0]} gave no answer: {error}. Check that Slurm's commands work here.") from None
    if result.returncode:
        raise YetoError(f"{command[0]} failed: {last_lines(result.stderr, 2)}")
    return result.stdout


def with_allocated_hosts(inventory: Inventory, say: Callable[[str], None]) -> Inventory:
    """In the inventory's order, so that an island gets neighbouring machines."""
    names = [node.name for node in inventory.supplied_by("slurm")]
    if not names:
        return inventory
    node_list = os.environ.get("SLURM_JOB_NODELIST")
    if not node_list or not job_id():
        raise BadInput(
            f"{inventory.path}: gives a `count` of nodes, and this is no Slurm job. Run it under "
            f"`sbatch --nodes={len(names)}` or `salloc`, add a `provision` command, or give each node `ssh`."
        )
    hosts = _ask("scontrol", "show", "hostnames", node_list).split()
    if len(hosts) < len(names):
        raise BadInput(
            f"{inventory.path}: needs {len(names)} nodes, and the Slurm job has {len(hosts)}. "
            f"Ask for `--nodes={len(names)}`, or lower a `count`."
        )
    if len(hosts) > len(names):
        say(f"warning: {some(hosts[len(names) :])} of this Slurm job will stand idle. Raise a `count`.")
    return inventory.with_hosts(dict(zip(names, hosts, strict=False)))


def parse_time_left(text: str) -> int | None:
    """Seconds, from squeue's `[[DAYS-]HOURS:]MINUTES:SECONDS`. None for UNLIMITED and the like."""
    parts = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())
    if not parts:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class _TimeLimit(threading.Thread):
    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._journal = journal
        self._say = say
        self._margin_s: float | None = None
        self._stop_at = float("inf")
        self.is_signalled = False
        self.is_over = threading.Event()

    def _ask_for_limit(self) -> None:
        with contextlib.suppress(YetoError):  # a busy controller leaves the last answer standing
            left = parse_time_left(_ask("squeue", "--noheader", f"--jobs={job_id()}", "--format=%L"))
            if left is not None:
                grace_s = self._journal.refresh().spec.job.checkpoint.grace_s
                self._margin_s = self._margin_s or min(grace_s + _LEAVING_S, left / 2)
                self._stop_at = time.monotonic() + left - self._margin_s

    def run(self) -> None:
        asked_at = float("-inf")
        while not self.is_over.wait(0.5):
            if time.monotonic() - asked_at > _ASK_EVERY_S:
                self._ask_for_limit()
                asked_at = time.monotonic()
            if self.is_signalled or time.monotonic() > self._stop_at:
                with contextlib.suppress(YetoError):  # the next turn tries again
                    name = self._journal.run.name
                    self._journal.stop(f"Its Slurm job was about to end. The next job resumes it with --run {name}.")
                    self._say("The Slurm job is about to end. Saving a last checkpoint.")
                    return


@contextlib.contextmanager
def stopping_before_time_limit(journal: Journal, say: Callable[[str], None]) -> Iterator[None]:
    """Also on the SIGUSR1 that `sbatch --signal` sends, and on the SIGTERM of `scancel`."""
    limit = _TimeLimit(journal, say)

    def note_signal(*_: object) -> None:
        limit.is_signalled = True

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGUSR1, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note_signal))
        stack.callback(limit.is_over.set)
        limit.start()
        yield
