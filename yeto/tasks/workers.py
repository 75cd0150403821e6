"""Calls users' functions in worker processes, so that one that hangs or crashes costs that call and nothing else."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from typing import Any

from yeto.errors import YetoError

_GROWTH_WAIT_S = 0.05
"""A call that has waited so long for a worker gets a new one. Quick functions so make do with few."""
_MAX_REPLY_BYTES = 16 << 20
_Worker = asyncio.subprocess.Process


class CallFailed(YetoError):
    def __init__(self, error: str, place: str = "", traceback: str = "", lacks_module: bool = False) -> None:
        super().__init__(place + error)
        self.error = error
        self.traceback = traceback
        self.lacks_module = lacks_module


class WorkerPool:
    """With `quiet`, the workers' output is discarded. `setting` is the job key of the time limit."""

    def __init__(self, timeout: float, setting: str, workers: int = 1, *, quiet: bool = False) -> None:
        self.timeout = timeout
        self._setting = setting
        self._most = workers
        self._quiet = quiet
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        self._taking = asyncio.Lock()
        self._count = 0

    async def _take(self) -> _Worker:
        async with self._taking:
            while self._count:
                worker = await self._idle_worker()
                if worker:
                    return worker
                if self._count < self._most:
                    break
            self._count += 1
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-B", "-m", "yeto.tasks.function_worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL if self._quiet else None,
                start_new_session=True,
                limit=_MAX_REPLY_BYTES,
            )

    async def _idle_worker(self) -> _Worker | None:
        getting = asyncio.ensure_future(self._idle.get())
        await asyncio.wait([getting], timeout=_GROWTH_WAIT_S)
        return None if getting.cancel() else getting.result()

    async def call(self, action: str, function: str, arguments: dict[str, Any]) -> Any:
        worker = await self._take()
        line = b""
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(json.dumps([action, function, arguments]).encode() + b"\n")
            line = await asyncio.wait_for(worker.stdout.readline(), self.timeout)
        except asyncio.TimeoutError:
            raise CallFailed(f"it took longer than {self._setting}, {self.timeout:g} s") from None
        except ValueError:
            raise CallFailed(f"it returned more than {_MAX_REPLY_BYTES >> 20} MiB") from None
        finally:
            if not line.endswith(b"\n"):
                await self._end(worker)
        if not line.endswith(b"\n"):
            raise CallFailed(f"its process died, with status {worker.returncode}")
        self._idle.put_nowait(worker)
        reply = json.loads(line)
        if "error" in reply:
            raise CallFailed(**reply)
        return reply["result"]

    async def _end(self, worker: _Worker) -> None:
        self._count -= 1
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        await worker.wait()

    async def close(self) -> None:
        while not self._idle.empty():
            await self._end(self._idle.get_nowait())
