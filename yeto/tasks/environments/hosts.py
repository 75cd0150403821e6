"""The sampler's end of the processes that hold episodes. An episode stays with the host that opened it."""

import asyncio

from yeto.processes import CLEAN_UP_S
from yeto.tasks.workers.process import Program, WorkerProcess

MAX_REPLY_BYTES = 256 << 20
_EPISODES_BEFORE_ANOTHER_HOST = 16


class HostProcess(WorkerProcess):
    def __init__(self, program: Program, *, is_shared: bool) -> None:
        super().__init__(program)
        self.episodes = 0
        self._is_shared = is_shared

    @property
    def takes_episodes(self) -> bool:
        """Whether it may get a new episode. One that may not ends with its last."""
        return self._is_shared and not self.is_broken


class Hosts:
    """The hosts of one environment. Several share the work of its Python, and bound what one crash costs."""

    def __init__(self, program: Program, limit: int) -> None:
        self._program = program
        self._limit = limit
        self._hosts: list[HostProcess] = []

    def acquire(self, *, alone: bool = False) -> HostProcess:
        """A host for one more episode. With `alone`, it holds no other, and ends with this one."""
        usable = [] if alone else [host for host in self._hosts if host.takes_episodes]
        host = min(usable, key=lambda host: host.episodes, default=None)
        if host is None or (host.episodes >= _EPISODES_BEFORE_ANOTHER_HOST and len(usable) < self._limit):
            host = HostProcess(self._program, is_shared=not alone)
            self._hosts.append(host)
        host.episodes += 1
        return host

    async def release(self, host: HostProcess) -> None:
        host.episodes -= 1
        if not host.takes_episodes and not host.episodes and host in self._hosts:
            self._hosts.remove(host)
            await host.end(CLEAN_UP_S)

    async def close(self) -> None:
        hosts = self._hosts
        self._hosts = []
        await asyncio.gather(*(host.end(CLEAN_UP_S) for host in hosts))
