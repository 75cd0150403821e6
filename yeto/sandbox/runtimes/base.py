"""What a runtime must do: start the server, apart from the node."""

import asyncio
import contextlib
import errno
import functools
import hashlib
import os
import shutil
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from yeto.errors import last_lines
from yeto.sandbox.spec import GATEWAY_SOCKET, BoxSpec, Mount, SandboxFault


@dataclass
class Launch:
    """The command that starts one box."""

    argv: list[str]
    env: Mapping[str, str]
    """Of the runtime's own process."""
    descriptors: list[int] = field(default_factory=list)
    """The runtime inherits these, and ours are then closed."""
    has_own_users: bool = False
    """Whether the box has a user namespace to itself."""
    shields_server: bool = False
    """Whether nothing inside can have the server killed, as by filling a cgroup or by lowering its limits."""
    is_servers_parent: bool = False
    """Whether the runtime's process is, so that the server can end with it."""
    uid: int | None = None
    """The user that the server becomes."""
    user: str | None = None
    """The image's own user for commands."""

    async def let_start(self) -> None:
        """Do what the runtime's process waits for."""

    def close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def close(self) -> None:
        """Give back what the start needed."""
        self.close_descriptors()

    async def clean_up(self) -> None:
        """Remove what is left after the runtime's process has ended badly."""


@dataclass(frozen=True)
class Image:
    id: str
    user: str | None = None
    entrypoint: tuple[str, ...] = ()


class Runtime(ABC):
    """It belongs to one event loop."""

    name: ClassVar[str]
    program: ClassVar[str]
    runs_images: ClassVar[bool] = True
    builds_images: ClassVar[bool] = False

    def __init__(self) -> None:
        self._images: dict[str, Image] = {}
        self._fetches = asyncio.Semaphore(os.cpu_count() or 1)

    @functools.cached_property
    def path(self) -> str:
        found = shutil.which(self.program)
        if not found:
            raise SandboxFault(f"there is no {self.program} on the PATH")
        return found

    @abstractmethod
    async def launch(self, spec: BoxSpec) -> Launch: ...

    async def image(self, name: str, make: Callable[[], Awaitable[None]] | None = None) -> Image:
        """The node's image of that name. If it has none, one process pulls it, or calls `make`, and the others wait."""
        if name in self._images:
            return self._images[name]
        async with _node_lock(f"{self.name} {name}"), self._fetches:
            image = self._images.get(name) or await self._look_up(name)
            if image is None:
                await (make() if make else self._fetch(name))
                image = await self._look_up(name)
            if image is None:
                raise SandboxFault(f"the image {name} cannot be found, even now that it has been fetched")
            self._images[name] = image
        return image

    async def build(self, name: str, context: Path, timeout_s: float) -> None:
        """Build the folder's Dockerfile."""
        raise SandboxFault(f"{self.name} cannot build a Dockerfile")

    async def _look_up(self, name: str) -> Image | None:
        return None

    async def _fetch(self, name: str) -> None:
        raise SandboxFault(f"{self.name} runs no image")


@contextlib.asynccontextmanager
async def _node_lock(name: str) -> AsyncIterator[None]:
    """One holder on the node. It is a socket's abstract name, so it leaves no file and ends with its holder."""
    address = b"\0yeto-" + hashlib.sha256(f"{os.getuid()} {name}".encode()).hexdigest().encode()
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(address)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            await asyncio.sleep(0.05)
        yield


class ProgramFailed(SandboxFault):
    """A command of the runtime ended with an error."""


def mounts_of(spec: BoxSpec) -> list[Mount]:
    gateway = [Mount(spec.gateway, GATEWAY_SOCKET)] if spec.gateway else []
    return sorted([*spec.mounts, *gateway], key=lambda mount: mount.inside)  # a folder before those inside it


async def output_of(argv: Sequence[str], timeout_s: float = 120, stdin: bytes = b"") -> str:
    """Run one of a runtime's commands. Raises ProgramFailed."""
    pipes = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, stdin=pipes, stdout=pipes, stderr=pipes)
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(stdin), timeout_s)
    except asyncio.TimeoutError:
        raise ProgramFailed(f"`{Path(argv[0]).name} {argv[1]}` took longer than {timeout_s:g} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        said = last_lines((stdout + stderr).decode(errors="replace"), 5)
        raise ProgramFailed(said or f"`{Path(argv[0]).name} {argv[1]}` ended with status {process.returncode}")
    return stdout.decode(errors="replace")
