"""The sampler's end of the processes that hold episodes. An episode stays with the host that opened it."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any

from yeto.config.secrets import masked
from yeto.processes import CLEAN_UP_S
from yeto.tasks.workers.pool import CallFailed

MAX_REPLY_BYTES = 256 << 20
_EPISODES_BEFORE_ANOTHER_HOST = 16
Start = Callable[[], Awaitable[asyncio.subprocess.Process]]


class HostProcess:
    def __init__(self, start: Start) -> None:
        self.episodes = 0
        self.is_retired = False
        """It has died, hangs, or is one episode's own. It gets no new episode, and ends with its last."""
        self.has_replied = False
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._death: dict[str, Any] | None = None
        self._starting = asyncio.ensure_future(start())
        self._reading = asyncio.create_task(self._read_replies())

    async def _read_replies(self) -> None:
        process = await self._starting
        assert process.stdout
        with contextlib.suppress(ValueError):  # a line that is too long, or is no JSON
            while line := await process.stdout.readline():
                reply = json.loads(line)
                self.has_replied = True
                waiting = self._waiting.get(reply.pop("number"))
                if waiting and not waiting.done():
                    waiting.set_result(masked(reply))
        self.is_retired = True
        await self._kill(process)
        self._death = {"error": f"its process died, with status {process.returncode}", "was_cut_off": True}
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(self._death)

    async def _kill(self, process: asyncio.subprocess.Process) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()

    async def call(self, request: list[Any], timeout: float) -> Any:
        process = await asyncio.shield(self._starting)
        assert process.stdin
        if self._death:
            raise CallFailed(**self._death)
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        process.stdin.write(json.dumps([number, *request]).encode() + b"\n")
        try:
            reply = await asyncio.wait_for(self._waiting[number], timeout)
        except asyncio.TimeoutError:
            self.is_retired = True
            raise CallFailed(f"it took longer than tools.timeout_s, {timeout:g} s", was_cut_off=True) from None
        finally:
            del self._waiting[number]
        if "error" in reply:
            raise CallFailed(**reply)
        return reply["result"]

    async def end(self) -> None:
        """It closes what is still open, and leaves."""
        process = await self._starting
        assert process.stdin
        process.stdin.close()
        await asyncio.wait([self._reading], timeout=CLEAN_UP_S)
        await self._kill(process)


class Hosts:
    """Those of one environment. Several share the work of its Python, and bound what one crash costs."""

    def __init__(self, start: Start, limit: int) -> None:
        self._start = start
        self._limit = limit
        self._hosts: list[HostProcess] = []

    def acquire(self, *, alone: bool = False) -> HostProcess:
        """A host for one more episode. With `alone`, it holds no other, and ends with this one."""
        if alone:
            own = HostProcess(self._start)
            own.is_retired = True
            own.episodes = 1
            self._hosts.append(own)
            return own
        usable = [host for host in self._hosts if not host.is_retired]
        host = min(usable, key=lambda host: host.episodes, default=None)
        if host is None or (host.episodes >= _EPISODES_BEFORE_ANOTHER_HOST and len(usable) < self._limit):
            host = HostProcess(self._start)
            self._hosts.append(host)
        host.episodes += 1
        return host

    async def release(self, host: HostProcess) -> None:
        host.episodes -= 1
        if host.is_retired and not host.episodes and host in self._hosts:
            self._hosts.remove(host)
            await host.end()

    async def close(self) -> None:
        hosts = self._hosts
        self._hosts = []
        await asyncio.gather(*(host.end() for host in hosts))
