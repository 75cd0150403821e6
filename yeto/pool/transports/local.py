"""Runs scripts on this machine."""

import asyncio
import contextlib
import os
import signal

from yeto.config.nodes import Node
from yeto.pool.scripts import RUN_STDIN
from yeto.pool.transports.base import CommandResult


class LocalTransport:
    async def open(self, node: Node) -> None:
        pass

    async def run(self, node: Node, script: bytes) -> CommandResult:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *RUN_STDIN, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        try:
            output, errors = await process.communicate(script)
        finally:
            if process.returncode is None:  # the caller gave up
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        return CommandResult(process.returncode, output, errors)

    async def close(self) -> None:
        pass
