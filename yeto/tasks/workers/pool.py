"""Calls users' functions in worker processes, so that one that hangs or crashes costs that call and nothing else."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import signal
import sys
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from yeto.config.secrets import masked, remember, secrets_in, without_url_logins
from yeto.errors import YetoError
from yeto.exchange.samples import CallCounts
from yeto.tasks.workers.memory_limit import MEMORY_VARIABLE
from yeto.tasks.workers.variables import users_variables
from yeto.user_code import FOLDER_VARIABLE, file_of

_GROWTH_WAIT_S = 0.05
"""A call that has waited so long for a worker gets a new one. That way quick functions need few workers."""
_MAX_REPLY_BYTES = 16 << 20
_LONGEST_ERROR = 1000
_INSPECTIONS = ("describe", "takes_groups")
"""These actions do not call the function."""
LOAD_S = 120
"""The least time that a new worker has to start and import a function. No answer is to blame for that time."""
_Worker = asyncio.subprocess.Process


class CallFailed(YetoError):
    def __init__(
        self,
        error: str,
        place: str = "",
        traceback: str = "",
        lacks_module: bool = False,
        was_raised: bool = False,
        was_cut_off: bool = False,
    ) -> None:
        error = without_url_logins(error)[:_LONGEST_ERROR]  # only now, since a key that is cut in two cannot be masked
        super().__init__(place + error)
        self.error = error
        self.place = place
        self.traceback = traceback
        self.lacks_module = lacks_module
        self.was_raised = was_raised
        """By the function itself, as when a service refuses it. The same call may then succeed later."""
        self.was_cut_off = was_cut_off
        """It hung, its process died, or it ran out of memory."""


class CallMeter:
    """Counts calls of users' code, for the metrics."""

    def __init__(self) -> None:
        self._calls = self._failures = 0
        self._seconds = 0.0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except CallFailed:
            self._failures += 1
            raise
        finally:
            self._calls += 1
            self._seconds += time.monotonic() - started

    def take(self) -> CallCounts:
        """Those since the last time."""
        counts = CallCounts(calls=self._calls, failures=self._failures, seconds=self._seconds)
        self._calls = self._failures = 0
        self._seconds = 0.0
        return counts


async def start_python(
    arguments: Sequence[str], env: Mapping[str, str], folder: Path | None, *, quiet: bool, reply_bytes: int
) -> asyncio.subprocess.Process:
    """A worker that takes requests on stdin, and replies on stdout. Pass each reply through `masked`."""
    remember(secrets_in(os.environ) | secrets_in(env, own=list(env)))
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-B", "-m", *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL if quiet else None,
        env=users_variables({**env, FOLDER_VARIABLE: str(folder or "")}),
        start_new_session=True,
        limit=reply_bytes,
    )


def _request(number: int, action: str, function: str, arguments: dict[str, Any]) -> bytes:
    return json.dumps([number, action, function, arguments]).encode() + b"\n"


def memory_setting(memory_gib: float | None) -> dict[str, str]:
    return {MEMORY_VARIABLE: "" if memory_gib is None else str(memory_gib)}


class _FolderWorkers:
    """The processes that run one folder's functions. Their number grows with the demand, up to `limit`."""

    def __init__(
        self, limit: int, quiet: bool, env: Mapping[str, str], reply_bytes: int, current_folder: Path | None
    ) -> None:
        self._reply_bytes = reply_bytes
        self._env = env
        self._current_folder = current_folder
        self._limit = limit
        self._quiet = quiet
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        self._acquiring = asyncio.Lock()
        self._count = 0

    async def acquire(self) -> _Worker:
        async with self._acquiring:
            while self._count:
                worker = await self._wait_for_idle_worker()
                if worker:
                    return worker
                if self._count < self._limit:
                    break
            self._count += 1
            return await start_python(
                ["yeto.tasks.workers.function_worker"],
                self._env,
                self._current_folder,
                quiet=self._quiet,
                reply_bytes=self._reply_bytes,
            )

    async def _wait_for_idle_worker(self) -> _Worker | None:
        getting = asyncio.ensure_future(self._idle.get())
        await asyncio.wait([getting], timeout=_GROWTH_WAIT_S)
        return None if getting.cancel() else getting.result()

    def release(self, worker: _Worker) -> None:
        self._idle.put_nowait(worker)

    async def kill(self, worker: _Worker) -> None:
        self._count -= 1
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        await worker.wait()

    async def close(self) -> None:
        while not self._idle.empty():
            await self.kill(self._idle.get_nowait())


class WorkerPool:
    """Each folder of users' code gets its own processes, so that two folders may each have a `utils.py`.

    With `quiet`, the workers' output is discarded. `setting` is the job key of the time limit. With `enters_folder`,
    a worker's current folder is that of its code.
    """

    def __init__(
        self,
        timeout: float,
        setting: str,
        workers: int = 1,
        *,
        quiet: bool = False,
        memory_gib: float | None = None,
        env: Mapping[str, str] | None = None,
        enters_folder: bool = False,
        reply_bytes: int = _MAX_REPLY_BYTES,
    ) -> None:
        self._reply_bytes = reply_bytes
        self.timeout = timeout
        self._setting = setting
        self._new_workers = functools.partial(
            _FolderWorkers, workers, quiet, {**(env or {}), **memory_setting(memory_gib)}, reply_bytes
        )
        self._enters_folder = enters_folder
        self._by_folder: dict[Path | None, _FolderWorkers] = {}
        self.meter = CallMeter()
        self._request_numbers = itertools.count()
        self._loaded: weakref.WeakKeyDictionary[_Worker, set[str]] = weakref.WeakKeyDictionary()

    async def call(self, action: str, function: str, arguments: dict[str, Any]) -> Any:
        number = next(self._request_numbers)
        request = _request(number, action, function, arguments)
        file = file_of(function)
        folder = file.parent if file else None
        if folder not in self._by_folder:
            self._by_folder[folder] = self._new_workers(folder if self._enters_folder else None)
        workers = self._by_folder[folder]
        worker = await workers.acquire()
        with contextlib.nullcontext() if action in _INSPECTIONS else self.meter.timing():
            return await self._call_on(workers, worker, function, request, number)

    async def _call_on(
        self, workers: _FolderWorkers, worker: _Worker, function: str, request: bytes, number: int
    ) -> Any:
        try:
            await self._load(worker, function)
            reply = await self._exchange(worker, request, number, self.timeout)
        except BaseException:
            await workers.kill(worker)  # it may still answer, and the next call would get that reply
            raise
        if reply is None:
            await workers.kill(worker)
            raise CallFailed(f"its process died, with status {worker.returncode}", was_cut_off=True)
        workers.release(worker)
        if "error" in reply:
            raise CallFailed(**reply)
        return reply["result"]

    async def _load(self, worker: _Worker, function: str) -> None:
        """Import the function before the call's time begins. If that raises, the call meets the same error."""
        loaded = self._loaded.setdefault(worker, set())
        if function not in loaded:
            loaded.add(function)
            number = next(self._request_numbers)
            await self._exchange(worker, _request(number, "load", function, {}), number, max(self.timeout, LOAD_S))

    async def _exchange(self, worker: _Worker, request: bytes, number: int, timeout: float) -> dict[str, Any] | None:
        """Send a request, and read the reply to it. None if the worker died."""
        assert worker.stdin and worker.stdout
        worker.stdin.write(request)
        try:
            line = await asyncio.wait_for(worker.stdout.readline(), timeout)
        except asyncio.TimeoutError:
            limit = self._setting if timeout == self.timeout else "the limit for importing it"
            raise CallFailed(f"it took longer than {limit}, {timeout:g} s", was_cut_off=True) from None
        except ValueError:
            raise CallFailed(f"it returned more than {self._reply_bytes >> 20} MiB") from None
        if not line.endswith(b"\n"):
            return None
        with contextlib.suppress(ValueError):
            reply = json.loads(line)
            if isinstance(reply, dict) and reply.pop("number", None) == number:
                return dict(masked(reply))
        raise CallFailed("its process sent something other than the reply to this call")

    async def close(self) -> None:
        for workers in self._by_folder.values():
            await workers.close()
