"""A process that forks one for each episode of a harness. Requests are numbered, and replies come in any order.

An agent may keep its client in a global, change its folder or hang, so episodes share no process. They share this
one's imports, which take an agent's library seconds.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from yeto.processes import adopt_orphans, die_with_parent, kill_all, living_descendants, sweep_descendants
from yeto.sandbox.handle import Sandbox
from yeto.sandbox.meter import METER
from yeto.sandbox.spec import SandboxFault
from yeto.tasks.harbor.task import task_in
from yeto.tasks.harness.outcome import Ending, scores_if_any
from yeto.tasks.workers.function_worker import call, failure_reply, take_pipes
from yeto.tasks.workers.memory_limit import limit_own_memory
from yeto.user_code import enter_code_folder, load_object

_SWEEP_S = 1.0
_NOT_FOUND = 127


def _play_function(name: str, arguments: dict[str, Any], truth: Any) -> Ending:
    """Call the function. With a Harbor task it gets the task's box, and the task's verifier has the last word."""
    task = task_in(truth)
    sandbox = Sandbox(task.start) if task else None
    ending = Ending()

    def stop(*_: object) -> NoReturn:
        raise SystemExit("it ran out of time")

    try:
        signal.signal(signal.SIGTERM, stop)
        ending.scores = scores_if_any(call(load_object(name, {}), arguments | ({"sandbox": sandbox} if task else {})))
    except SandboxFault:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        ending.failure = failure_reply(error, name)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if task and sandbox:
        ending.scores, ending.no_reward = sandbox.with_box(task.verify).result()
        sandbox.close()
    return ending


def _run_function(folder: Path, name: str, arguments: dict[str, Any], truth: Any) -> None:
    limit_own_memory()
    own_pid = os.getpid()
    inherited = set(sys.modules)
    try:
        ending = _play_function(name, arguments, truth)
    except SandboxFault as fault:
        ending = Ending(sandbox_fault=str(fault))
    if os.getpid() == own_pid:  # and not a fork of the function's that has come back here
        late = [name for name in list(sys.modules) if name not in inherited and name.partition(".")[0] in inherited]
        reply = {"sandbox_use": METER.take(), "result": vars(ending), "late_imports": late}
        (folder / "ending").write_text(json.dumps(reply))


def _run_command(folder: Path, argv: list[str], env: dict[str, str]) -> None:
    os.chdir(folder / "work")
    os.dup2(os.open(folder / "input", os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, os.environ | env)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(_NOT_FOUND)


class Host:
    def __init__(self) -> None:
        self._requests, self._replies = take_pipes()
        self._episodes: dict[int, tuple[int, Path]] = {}
        """By process id, the number of the request that waits for it, and the episode's folder."""
        self._sweep_at: float | None = None

    def _reply(self, number: int, reply: dict[str, Any]) -> None:
        print(json.dumps({"number": number, **reply}), file=self._replies, flush=True)

    def _take(self, number: int, action: str, *arguments: Any) -> None:
        if action == "load":
            try:
                if arguments[0]:
                    load_object(arguments[0], {})
                gc.freeze()  # a collection in a fork would copy every page of the imports
            except (Exception, SystemExit) as error:
                return self._reply(number, failure_reply(error, arguments[0]))
        elif action == "signal":
            for pid, (_, folder) in self._episodes.items():
                if str(folder) == arguments[0]:
                    os.kill(pid, arguments[1])
        else:
            return self._start(number, action, Path(arguments[0]), arguments[1:])
        self._reply(number, {"result": None})

    def _start(self, number: int, kind: str, folder: Path, arguments: tuple[Any, ...]) -> None:
        pid = os.fork()
        if pid:
            self._episodes[pid] = (number, folder)
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            die_with_parent()
            adopt_orphans()  # so what it starts comes to the host only once it has ended
            if "numpy.random" in sys.modules:  # `random` seeds itself anew in a fork, and numpy does not
                sys.modules["numpy.random"].seed()
            (_run_function if kind == "function" else _run_command)(folder, *arguments)
            sys.stdout.flush()
        finally:
            os._exit(0)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self._episodes:
                    self._report(*self._episodes.pop(pid), os.waitstatus_to_exitcode(status))

    def _report(self, number: int, folder: Path, exit_code: int) -> None:
        self._sweep_at = self._sweep_at or time.monotonic() + _SWEEP_S
        try:
            reply = json.loads((folder / "ending").read_text())
        except (OSError, ValueError):
            reply = {"result": vars(Ending(exit_code=exit_code))}
        late_imports = reply.pop("late_imports", ())
        self._reply(number, reply)
        # Libraries load most of their parts at the first call, which would cost every episode a second.
        for name in late_imports:
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
        gc.freeze()

    def _end_orphans(self) -> None:
        """End what finished episodes have left running. Listing the processes is slow, so it is done in batches."""
        self._sweep_at = None
        for process in living_descendants(os.getpid()):
            with contextlib.suppress(Exception):
                if process.pid not in self._episodes and process.ppid() == os.getpid():
                    kill_all([*process.children(recursive=True), process])

    def serve(self) -> None:
        """Answer requests until the sampler is gone."""
        woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        requests = self._requests.fileno()
        unread = b""
        while True:
            ready, _, _ = select.select([requests, woken], [], [], _SWEEP_S if self._sweep_at else None)
            if woken in ready:
                os.read(woken, 1 << 16)
                self._reap()
            if self._sweep_at and time.monotonic() > self._sweep_at:
                self._end_orphans()
            if requests in ready:
                data = os.read(requests, 1 << 20)
                if not data:
                    return
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._take(*json.loads(line))


def main() -> None:
    die_with_parent()
    adopt_orphans()
    enter_code_folder()
    try:
        Host().serve()
    finally:
        sweep_descendants()
    os._exit(0)


if __name__ == "__main__":
    main()
