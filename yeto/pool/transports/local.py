"""Runs scripts on this machine."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence

from yeto.config.nodes import Node
from yeto.pool.scripts import RUN_STDIN
from yeto.pool.transports.base import CommandResult


async def run_process(command: Sequence[str], stdin: bytes, env: Mapping[str, str] | None = None) -> CommandResult:
    """In a session of its own, so that it has no terminal to ask on, and ends whole if the caller gives up."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
    )
    try:
        output, errors = await process.communicate(stdin)
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    return CommandResult(process.returncode, output, errors)


class LocalTransport:
    async def open(self, node: Node) -> None:
        pass

    async def run(self, node: Node, script: bytes) -> CommandResult:
        return await run_process(RUN_STDIN, script)

    async def close(self) -> None:
        pass
