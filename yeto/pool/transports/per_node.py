"""Takes for each node the SSH client that its login needs."""

import asyncio
import shutil
from pathlib import Path

from yeto.config.nodes import Node
from yeto.errors import YetoError
from yeto.pool.transports.asyncssh import SshConnector
from yeto.pool.transports.base import CommandResult, LoginRefused, Transport
from yeto.pool.transports.system_ssh import SystemSsh


class AnySsh:
    """The built-in client is the default, since it needs no process for each command."""

    def __init__(self, config: Path | None) -> None:
        self._builtin = SshConnector(config)
        self._system = SystemSsh(config)
        self._chosen: dict[str, Transport] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    async def open(self, node: Node) -> None:
        async with self._locks.setdefault(node.name, asyncio.Lock()):
            if node.name not in self._chosen:
                self._chosen[node.name] = await self._connect(node)

    async def _connect(self, node: Node) -> Transport:
        may_choose = node.transport == "auto" and shutil.which("ssh")
        if node.transport == "system" or (may_choose and await self._builtin.needs_system_ssh(node)):
            await self._system.open(node)
            return self._system
        try:
            await self._builtin.open(node)
            return self._builtin
        except LoginRefused as refusal:
            if not may_choose:
                raise
            try:  # a config does not show that a site wants a password, a code or Kerberos
                await self._system.open(node)
            except YetoError as second_refusal:
                raise LoginRefused(f"{refusal} The system's ssh failed too. {second_refusal}") from None
            return self._system

    async def run(self, node: Node, script: bytes) -> CommandResult:
        await self.open(node)
        return await self._chosen[node.name].run(node, script)

    async def close(self) -> None:
        await self._builtin.close()
        await self._system.close()
