"""The system's own `ssh`, for logins that only it can make: a ControlMaster, two factors, Kerberos, hardware keys."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from yeto.config.nodes import Node
from yeto.errors import YetoError, last_lines
from yeto.pool.scripts import RUN_STDIN
from yeto.pool.ssh_config import resolve, target_arguments
from yeto.pool.transports.base import CommandResult, LoginRefused
from yeto.pool.transports.local import run_process

_SSH_FAILED = 255
_HANDSHAKES = 8
"""MaxStartups begins to drop connections at 10, and the nodes may share a jump host."""
_IDLE_MASTER_S = 300
"""A connection of ours that a killed launcher leaves behind ends after so long."""


def _can_ask() -> bool:
    return (sys.stdin is not None and sys.stdin.isatty()) or os.environ.get("SSH_ASKPASS_REQUIRE") == "force"


class SystemSsh:
    """Each node's commands share one connection: the user's ControlMaster if there is one, or else one of ours."""

    def __init__(self, config: Path | None) -> None:
        self._config = config
        self._sockets = tempfile.TemporaryDirectory(prefix="yeto-ssh-", dir="/tmp")  # a socket's path must be short
        self._arguments: dict[str, list[str]] = {}
        self._own_masters: list[list[str]] = []
        self._connected: set[str] = set()
        self._handshakes = asyncio.Semaphore(_HANDSHAKES)
        self._asking = asyncio.Lock()

    async def _arguments_for(self, node: Node) -> list[str]:
        if node.name in self._arguments:
            return self._arguments[node.name]
        settings = await resolve(node.ssh, self._config)
        options = {
            "ControlMaster": "auto",
            "ControlPersist": settings.control_persist or _IDLE_MASTER_S,
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",
            "ConnectTimeout": round(settings.connect_timeout),
            "ServerAliveInterval": round(settings.keepalive),
        }
        if not settings.control_path:
            options["ControlPath"] = f"{self._sockets.name}/{os.urandom(6).hex()}"
        if node.jump:
            options["ProxyJump"] = node.jump
        arguments = ["-T", *(f"-o{name}={value}" for name, value in options.items())]
        arguments += target_arguments(node.ssh, self._config)
        if not settings.control_path:
            self._own_masters.append(arguments)
        self._arguments[node.name] = arguments
        return arguments

    async def open(self, node: Node) -> None:
        if node.name in self._connected:
            return
        if not shutil.which("ssh"):
            raise YetoError("This machine has no `ssh`. Install OpenSSH's client, or set `transport: builtin`.")
        async with self._handshakes:
            arguments = await self._arguments_for(node)
            status, errors = await asyncio.to_thread(_log_in, arguments, asks=False)
        if status and "Permission denied" in errors and _can_ask():
            async with self._asking:  # one prompt at a time
                status, errors = await asyncio.to_thread(_log_in, arguments, asks=True)
        _require_logged_in(node, status, errors)
        self._connected.add(node.name)

    async def run(self, node: Node, script: bytes) -> CommandResult:
        await self.open(node)
        command = ["ssh", "-oBatchMode=yes", "-oControlMaster=no", *self._arguments[node.name], shlex.join(RUN_STDIN)]
        result = await run_process(command, script)
        if result.status != _SSH_FAILED:
            return result
        self._connected.discard(node.name)
        return result._replace(status=None)

    async def close(self) -> None:
        await asyncio.gather(*(run_process(["ssh", "-O", "exit", *arguments], b"") for arguments in self._own_masters))
        self._sockets.cleanup()


def _log_in(arguments: list[str], *, asks: bool) -> tuple[int, str]:
    """Log in, and leave a master in the background.

    It may keep its output open, so that goes to a file, and no pipe.
    """
    with tempfile.TemporaryFile() as errors:
        command = ["ssh", f"-oBatchMode={'no' if asks else 'yes'}", *arguments, "true"]
        nothing = subprocess.DEVNULL
        try:
            status = subprocess.call(
                command, stdin=nothing, stdout=nothing, stderr=errors, start_new_session=not asks, timeout=180
            )
        except subprocess.TimeoutExpired:
            return _SSH_FAILED, "the login took over 3 minutes"
        errors.seek(0)
        return status, errors.read().decode(errors="replace")


def _require_logged_in(node: Node, status: int, errors: str) -> None:
    if "IDENTIFICATION HAS CHANGED" in errors:  # `StrictHostKeyChecking no` would let it pass
        raise YetoError(
            f"The host key of {node.ssh} has changed, so it is refused. "
            "If the change is expected, remove the old key with `ssh-keygen -R`."
        )
    if not status:
        return
    said = " ".join(last_lines(errors, 2).splitlines())
    if "Permission denied" in errors:
        raise LoginRefused(
            f"{node.ssh} refused the login: {said} Launch from a terminal, where ssh can ask for a password or a "
            f"code. Or give the host a ControlPath in your SSH config, and first run: ssh -MNf {node.ssh}"
        )
    if "Host key verification failed" in errors:
        raise YetoError(f"The host key of {node.ssh} is not known. Run `ssh {node.ssh}` once, and accept it.")
    raise YetoError(f"{node.ssh} does not answer: {said} Check the address, and that `ssh {node.ssh}` works.")
