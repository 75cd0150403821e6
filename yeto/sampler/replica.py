"""One engine's process, and the release that it serves."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
from collections.abc import AsyncIterator

import aiohttp

from yeto.exchange.assignment import Command
from yeto.exchange.releases.mirror import Copy
from yeto.processes import kill_all, living_descendants
from yeto.sampler.client import EngineClient, EngineError

log = logging.getLogger(__name__)
START_TIMEOUT_S = 3600
"""A model of hundreds of gigabytes takes most of that to load."""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Replica:
    def __init__(self, command: Command, reloads: bool, session: aiohttp.ClientSession) -> None:
        self._command, self._reloads, self._session = command, reloads, session
        self._process: subprocess.Popen[bytes] | None = None
        self._client: EngineClient | None = None
        self._serving: Copy | None = None
        self._changed = asyncio.Condition()
        self._swapping = False
        self._requests = 0
        self.load = 0
        """Requests that use it, or wait to."""

    def require_alive(self) -> None:
        if self._process and self._process.poll() is not None:
            raise EngineError(f"The engine exited with status {self._process.returncode}. Its last lines are above.")

    @contextlib.asynccontextmanager
    async def serving(self, oldest_step: int) -> AsyncIterator[tuple[EngineClient, Copy]]:
        """Wait for a release that is new enough. It is the one served until the block ends."""
        self.load += 1
        async with self._changed:
            await self._changed.wait_for(
                lambda: not self._swapping and self._serving and self._serving.manifest.step >= oldest_step
            )
            self._requests += 1
        assert self._client and self._serving
        try:
            yield self._client, self._serving
        finally:
            async with self._changed:
                self._requests, self.load = self._requests - 1, self.load - 1
                self._changed.notify_all()

    async def swap_to(self, copy: Copy) -> None:
        async with self._changed:
            self._swapping = True
            await self._changed.wait_for(lambda: not self._requests)
        if self._client and self._reloads:
            await self._client.reload(copy.folder)
        else:
            await self._restart(copy)
        async with self._changed:
            self._serving, self._swapping = copy, False
            self._changed.notify_all()

    async def _restart(self, copy: Copy) -> None:
        if old := self._process:
            self._process = None
            children = living_descendants(old.pid)
            old.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(old.wait, 30)
            old.kill()
            kill_all(children)
            await asyncio.to_thread(old.wait)
        port = _free_port()
        argv = self._command.filled(release=copy.folder, port=port)
        environment = os.environ | self._command.env
        if "yeto.engine" not in argv:  # yeto's private packages must not shadow the vendor's
            environment["PYTHONPATH"] = environment.get("YETO_NODE_PYTHONPATH", "")
        log.info("starting the engine on port %d", port)
        try:
            self._process = subprocess.Popen(argv, env=environment, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise EngineError(f"{argv[0]} cannot be started: {error.strerror}. Install it on this node.") from None
        self._client = EngineClient(self._session, port)
        deadline = asyncio.get_running_loop().time() + START_TIMEOUT_S
        while not await self._client.is_healthy():
            self.require_alive()
            if asyncio.get_running_loop().time() > deadline:
                raise EngineError(f"The engine was not healthy after {START_TIMEOUT_S} s.")
            await asyncio.sleep(0.2)
