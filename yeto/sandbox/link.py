"""A runtime's process, and the sockets that are its stdin and stdout. It costs two descriptors and no thread.

One socket would not do for both. Closed with a reply unread, it gives its reader an error in place of the end of input.
podman passes only the latter on to the server, so the box would outlive its owner.
"""

import asyncio
import contextlib
import functools
import os
import platform
import re
import resource
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from yeto.errors import last_lines
from yeto.sandbox.bootstrap import server_input
from yeto.sandbox.inside.server import GREETING, READY
from yeto.sandbox.runtimes.base import Launch, Runtime
from yeto.sandbox.spec import GATEWAY_SOCKET, WORK_FOLDER, BoxSpec, SandboxFault
from yeto.sandbox.system import SYSTEM_PATH, system_variables

_START_S = 300
_END_S = 20
KILLED = 128 + signal.SIGKILL.value
_RUNTIME_FAILED = 125
"""The status of Docker's and podman's own errors."""
_OPEN_FILES = 4096
_ROOM_FOR_OTHER_THREADS = 4096


@functools.cache
def _allow_many_descriptors() -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))


def _process_rlimit(spec: BoxSpec, launch: Launch) -> int:
    """The kernel counts a user's threads in each user namespace since Linux 5.14, and otherwise on the whole node."""
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if launch.has_own_users and version >= (5, 14):
        return spec.processes
    on_node = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    return on_node + _ROOM_FOR_OTHER_THREADS + spec.processes


def _settings(spec: BoxSpec, launch: Launch) -> dict[str, Any]:
    rlimits = {
        "RLIMIT_CORE": 0,
        "RLIMIT_FSIZE": spec.disk_bytes,
        "RLIMIT_NOFILE": _OPEN_FILES,
        "RLIMIT_NPROC": _process_rlimit(spec, launch),
    }
    if spec.limits_each_process:
        rlimits["RLIMIT_DATA"] = spec.memory_bytes
    return {
        "uid": launch.uid,
        "dies_with_parent": launch.is_servers_parent,
        "user": spec.user or launch.user,
        "folder": spec.folder,
        "keeps_image_env": bool(spec.image),
        "default_env": {"PATH": SYSTEM_PATH, "HOME": "/root"} if spec.image else system_variables(),
        "env": dict(spec.env),
        "gateway": spec.gateway and GATEWAY_SOCKET,
        "writable": [*(["/"] if spec.image else []), WORK_FOLDER, "/tmp", "/dev/shm"],
        "rlimits": rlimits,
        "memory_bytes": spec.memory_bytes,
        "disk_bytes": spec.disk_bytes,
        "processes": spec.processes,
    }


class Link:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    _process: subprocess.Popen[bytes]

    def __init__(self, runtime: Runtime, launch: Launch) -> None:
        self.runtime = runtime.name
        self.image_user = launch.user
        self.port = 0
        self.is_closed = False
        self._launch = launch
        self._connections: list[asyncio.StreamWriter] = []

    @classmethod
    async def start(cls, runtime: Runtime, spec: BoxSpec) -> "Link":
        """Return once the server has greeted. Raises SandboxFault, with what the runtime said."""
        _allow_many_descriptors()
        try:
            with tempfile.TemporaryFile() as complaints, contextlib.closing(await runtime.launch(spec)) as launch:
                link = cls(runtime, launch)
                await link._spawn(complaints.fileno())
                if await link._greets(spec):
                    return link
                complaints.seek(0)
                said = last_lines(complaints.read(1 << 16).decode(errors="replace"), 5)
                raise SandboxFault(said or f"it ended with status {link.status}, and said nothing")
        except OSError as error:
            raise SandboxFault(str(error)) from None

    async def _spawn(self, stderr: int) -> None:
        launch = self._launch
        with contextlib.ExitStack() as their_ends:
            their_ends.callback(launch.close_descriptors)
            try:
                stdin, _, self.writer = await self._connect(their_ends)
                stdout, self.reader, _ = await self._connect(their_ends)
                self._process = subprocess.Popen(
                    launch.argv,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    env=launch.env,
                    cwd="/",
                    pass_fds=launch.descriptors,
                    start_new_session=True,
                )
            except BaseException:
                self.hang_up()
                raise

    async def _connect(
        self, their_ends: contextlib.ExitStack
    ) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
        """A descriptor for the runtime, and our streams to it."""
        ours, theirs = socket.socketpair()
        their_ends.enter_context(theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        self._connections.append(writer)
        return theirs.fileno(), reader, writer

    async def _greets(self, spec: BoxSpec) -> bool:
        greeting = b""
        try:
            self.writer.write(server_input(_settings(spec, self._launch)))
            await self._launch.let_start()
            ready = await asyncio.wait_for(self.reader.readexactly(READY.size), _START_S)
            greeting, self.port = READY.unpack(ready)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        except asyncio.TimeoutError:
            raise SandboxFault(f"it did not start in {_START_S} s") from None
        finally:
            if greeting != GREETING:
                self._launch.close()
                await self.close()
        return greeting == GREETING

    @property
    def status(self) -> int | None:
        return self._process.returncode

    @property
    def runtime_failed(self) -> bool:
        """No code inside can signal the runtime's own process."""
        if self._launch.shields_server and self.status == KILLED:
            return True
        return self.status is not None and (self.status < 0 or self.status == _RUNTIME_FAILED)

    def hang_up(self) -> None:
        """The server ends as soon as it sees this."""
        self.is_closed = True
        for connection in self._connections:
            connection.transport.abort()

    async def close(self) -> None:
        self.hang_up()
        deadline = time.monotonic() + _END_S
        pause_s = 0.001
        while self._process.poll() is None:
            if time.monotonic() > deadline:
                self._process.kill()
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 0.2)
        if self.status:
            # A runtime that was killed in mid-start leaves a child that waits for it.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            await self._launch.clean_up()
