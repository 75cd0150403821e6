"""SSH connections: checked host keys, shared jump hosts, and no more handshakes at once than an sshd allows."""

import asyncio
import contextlib
import functools
import logging
import random
import shlex
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from yeto.config.nodes import Node
from yeto.errors import YetoError
from yeto.pool.home import state_folder
from yeto.pool.scripts import RUN_STDIN
from yeto.pool.ssh_config import SshSettings, resolve
from yeto.pool.transports.base import CommandResult, LoginRefused

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it imports ciphers that cryptography has deprecated
    import asyncssh

logging.getLogger("asyncssh").addHandler(logging.NullHandler())
Connection = asyncssh.SSHClientConnection
_HANDSHAKES_PER_SSHD = 8
"""MaxStartups begins to drop connections at 10."""
_ATTEMPTS = 3
_MAX_HOPS = 8


@functools.cache
def _known_hosts(files: tuple[str, ...]) -> Any:
    """Like ssh, pass over a line that can't be read."""
    known = asyncssh.SSHKnownHosts()
    for line in (line for file in files for line in Path(file).read_text(errors="replace").splitlines()):
        with contextlib.suppress(ValueError):
            known.load(line)
    return known


@functools.cache
def _key_pairs(files: tuple[str, ...], certificates: tuple[str, ...]) -> list[Any]:
    """An encrypted key is passed over here, and serves through ssh-agent."""
    pairs: list[Any] = []
    for file in files:
        with contextlib.suppress(asyncssh.KeyImportError, OSError):
            pairs += asyncssh.load_keypairs([file], certlist=list(certificates))
    return pairs


class _HostKeyJudge(asyncssh.SSHClient):
    """Asked about a key that is not on record. asyncssh asks about a changed key in just the same way."""

    def __init__(self, settings: SshSettings, known: Any) -> None:
        self.settings = settings
        self.known = known
        self.changed = False

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.changed = any(self.known.match(host, addr, None if port == 22 else port)[:3])
        if self.changed or not self.settings.accepts_new_keys:
            return False
        state_folder().mkdir(parents=True, exist_ok=True)
        line = f"{host if port == 22 else f'[{host}]:{port}'} {key.export_public_key().decode()}"
        with (state_folder() / "known_hosts").open("a") as accepted:
            accepted.write(line)
        self.known.load(line)
        return True


def _has_ended(connecting: "asyncio.Task[Connection]") -> bool:
    """Whether it failed, or its link has dropped since."""
    if not connecting.done():
        return False
    return connecting.cancelled() or connecting.exception() is not None or connecting.result().is_closed()


class SshConnector:
    def __init__(self, config: Path | None) -> None:
        self._config = config
        self._routes: dict[tuple[str, ...], asyncio.Task[Connection]] = {}
        self._handshakes: dict[object, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_HANDSHAKES_PER_SSHD))
        self._settings: dict[str, SshSettings] = {}
        self._resolving = asyncio.Semaphore(16)
        _known_hosts.cache_clear()

    async def open(self, node: Node) -> None:
        await self.connect(node.ssh, node.jump)

    async def run(self, node: Node, script: bytes) -> CommandResult:
        connection = await self.connect(node.ssh, node.jump)
        try:
            result: Any = await connection.run(shlex.join(RUN_STDIN), input=script, encoding=None)
        except (asyncssh.Error, OSError) as error:
            return CommandResult(None, b"", str(error).encode())
        return CommandResult(result.returncode, result.stdout, result.stderr)

    async def connect(self, target: str, jump: str | None, depth: int = 0) -> Connection:
        route = (*(jump.split(",") if jump else ()), target)
        if route not in self._routes or _has_ended(self._routes[route]):
            self._routes[route] = asyncio.create_task(self._open(target, jump, depth))
        return await asyncio.shield(self._routes[route])

    async def _settings_of(self, target: str) -> SshSettings:
        async with self._resolving:
            if target not in self._settings:
                self._settings[target] = await resolve(target, self._config)
        return self._settings[target]

    async def needs_system_ssh(self, node: Node) -> bool:
        """Whether the config of the node, or of a jump host on its way, asks for what this client lacks."""
        settings = await self._settings_of(node.ssh)
        hops = (node.jump or settings.jump or "").split(",")
        on_the_way = [await self._settings_of(hop) for hop in filter(None, hops)]
        return any(host.needs_system_ssh for host in (settings, *on_the_way))

    async def _open(self, target: str, jump: str | None, depth: int) -> Connection:
        settings = await self._settings_of(target)
        tunnel = None
        hops = jump or settings.jump
        if hops:
            before, _, last = hops.rpartition(",")
            if depth >= _MAX_HOPS or (last == target and not before):
                raise YetoError(f"The jump hosts of {target} lead in a circle. Check ProxyJump in your SSH config.")
            try:
                tunnel = await asyncio.wait_for(self.connect(last, before or None, depth + 1), 120)
            except (YetoError, asyncio.TimeoutError) as error:
                kind = LoginRefused if isinstance(error, LoginRefused) else YetoError
                raise kind(f"Its jump host failed. {error}") from None
        sshd = (hops, settings.host, settings.port)
        async with self._handshakes[sshd]:
            for attempt in range(1, _ATTEMPTS):
                with contextlib.suppress(asyncssh.ConnectionLost, ConnectionResetError):
                    return await self._handshake(target, settings, tunnel)
                await asyncio.sleep(random.uniform(0.1, 0.5) * attempt)  # others are using up the sshd's slots
            try:
                return await self._handshake(target, settings, tunnel)
            except (asyncssh.ConnectionLost, ConnectionResetError) as error:
                raise YetoError(
                    f"{target} keeps dropping the connection: {error}. Check that `ssh {target}` works."
                ) from None

    async def _handshake(self, target: str, settings: SshSettings, tunnel: Connection | None) -> Connection:
        accepted = state_folder() / "known_hosts"
        known = _known_hosts((*settings.known_hosts, *([str(accepted)] if accepted.exists() else [])))
        judge = _HostKeyJudge(settings, known)
        proxy = ["sh", "-c", f"exec {settings.proxy_command}"] if settings.proxy_command and not tunnel else None
        port_flag = f"-p {settings.port} " if settings.port != 22 else ""
        by_hand = f"`ssh {port_flag}{settings.user}@{settings.host}`"
        try:
            return await asyncssh.connect(
                settings.host,
                settings.port,
                tunnel=tunnel,
                proxy_command=proxy,
                config=None,
                username=settings.user,
                known_hosts=known,
                host_key_alias=settings.key_alias,
                client_factory=lambda: judge,
                preferred_auth="publickey",
                connect_timeout=settings.connect_timeout,
                keepalive_interval=settings.keepalive,
                keepalive_count_max=3,
                x509_trusted_certs=None,
                gss_host=None,
                **_identities(settings),
            )
        except asyncssh.HostKeyNotVerifiable:
            if judge.changed:
                raise YetoError(
                    f"The host key of {target} has changed, so it is refused. If the change is expected, remove the "
                    f"old key with `ssh-keygen -R` from your known_hosts, or from {accepted}."
                ) from None
            raise YetoError(
                f"The host key of {target} is not known. Run {by_hand} once and accept it, or set "
                "`StrictHostKeyChecking accept-new` for it in your SSH config."
            ) from None
        except asyncssh.PermissionDenied:
            raise LoginRefused(
                f"{target} refused every key for {settings.user}. "
                f"Run `ssh-add`, or check that {by_hand} needs no password."
            ) from None
        except (asyncssh.ConnectionLost, ConnectionResetError):
            raise
        except (OSError, ValueError, asyncssh.Error, asyncio.TimeoutError) as error:
            cause = str(error) or f"timed out after {settings.connect_timeout:g} s"
            raise YetoError(
                f"{target} does not answer: {cause}. Check the address, and that {by_hand} works."
            ) from None

    async def close(self) -> None:
        for task in self._routes.values():
            if task.done() and not task.cancelled() and not task.exception():
                task.result().abort()
            task.cancel()
        await asyncio.sleep(0)


def _identities(settings: SshSettings) -> dict[str, Any]:
    pairs = _key_pairs(tuple(settings.identity_files), tuple(settings.certificate_files))
    options: dict[str, Any] = {"client_keys": pairs or (() if settings.agent else None), "agent_path": settings.agent}
    if settings.identities_only and settings.agent:
        # Every key that the agent offers counts against the server's MaxAuthTries.
        public = [pair.key_public_data for pair in pairs]
        for file in settings.identity_files:
            with contextlib.suppress(asyncssh.KeyImportError, OSError):
                public.append(asyncssh.read_public_key(file if file.endswith(".pub") else f"{file}.pub").public_data)
        options["agent_identities"] = public
    return options
