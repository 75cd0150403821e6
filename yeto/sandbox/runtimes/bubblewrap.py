"""bubblewrap: the node's own system folders in new namespaces. It is by far the quickest to start.

Its inner process waits for a word from the outer one, for ever if that has died. So the owner's end must not end the
outer one: there is no `--die-with-parent`, and no write that could raise SIGPIPE. The server ends when its owner's
socket closes, and both processes with it.
"""

import asyncio
import functools
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yeto.sandbox.bootstrap import server_command
from yeto.sandbox.runtimes.base import Launch, Runtime, mounts_of
from yeto.sandbox.runtimes.seccomp import system_call_filter
from yeto.sandbox.spec import WORK_FOLDER, BoxSpec
from yeto.sandbox.system import hidden_folders, loader_variables, system_paths

_NOBODY = 65534
_ALL_IDS = "0 0 4294967295"
_ROOTS_CAPABILITIES = ("CAP_DAC_OVERRIDE", "CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP")
"""They hold in the box's user namespace only. Commands get the first."""


@functools.cache
def _is_nodes_root() -> bool:
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split() == _ALL_IDS.split()


@functools.cache
def _sizes_folders(program: str) -> bool:
    """Whether it is 0.7 or newer. Under an older one, only the server's measuring limits the disk."""
    return "--size" in subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout


@functools.cache
def _system_flags(network: bool) -> list[str]:
    flags = []
    hidden = hidden_folders()
    for path in system_paths(network):
        if path.parent == Path("/") and path.is_symlink():
            flags += ["--symlink", str(path.readlink()), str(path)]
        else:
            flags += ["--ro-bind", str(path), str(path)]
    for folder in hidden:
        flags += ["--tmpfs", str(folder)]
    return flags


@dataclass
class _RootsLaunch(Launch):
    """bubblewrap maps one user, the caller. Root maps them all by itself, so that the server can become nobody."""

    info: socket.socket = field(kw_only=True)
    """Where bubblewrap names its inner process."""
    block: socket.socket = field(kw_only=True)
    """bubblewrap goes on at a byte from this, or when it is closed."""

    async def let_start(self) -> None:
        said = b""
        while not (pid := re.search(rb'"child-pid": *(\d+)\D', said)):
            chunk = await asyncio.get_running_loop().sock_recv(self.info, 4096)
            if not chunk:
                return
            said += chunk
        for name in ("uid_map", "gid_map"):
            Path("/proc", pid[1].decode(), name).write_text(_ALL_IDS)
        self.block.send(b"\n")

    def close(self) -> None:
        super().close()
        self.info.close()
        self.block.close()


class Bubblewrap(Runtime):
    name = "bubblewrap"
    program = "bwrap"
    runs_images = False

    async def launch(self, spec: BoxSpec) -> Launch:
        program = self.path
        argv = [program, *_namespace_flags(spec), *_folder_flags(spec, _sizes_folders(program)), "--cap-drop", "ALL"]
        descriptors = []
        rules = system_call_filter()
        if rules:
            descriptors.append(_pipe_with(rules))
            argv += ["--seccomp", str(descriptors[0])]
        server = ["--", *server_command([sys.executable])]
        env = loader_variables()
        traits: dict[str, Any] = {"has_own_users": True, "shields_server": bool(rules), "is_servers_parent": True}
        if not _is_nodes_root():
            return Launch([*argv, *server], env, descriptors, **traits)

        info, their_info = socket.socketpair()
        block, their_block = socket.socketpair()
        info.setblocking(False)
        argv += ["--info-fd", str(their_info.fileno()), "--userns-block-fd", str(their_block.fileno())]
        descriptors += [their_info.detach(), their_block.detach()]
        descriptors.append(os.dup(info.fileno()))  # so that what it writes has a reader, even if we are gone
        for capability in _ROOTS_CAPABILITIES:
            argv += ["--cap-add", capability]
        return _RootsLaunch([*argv, *server], env, descriptors, uid=_NOBODY, info=info, block=block, **traits)


def _pipe_with(content: bytes) -> int:
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    return reader


def _namespace_flags(spec: BoxSpec) -> list[str]:
    flags = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    if not spec.network:
        flags.append("--unshare-net")
    return [*flags, "--hostname", "localhost", "--as-pid-1", "--chdir", "/"]


def _folder_flags(spec: BoxSpec, has_sizes: bool) -> list[str]:
    flags = ["--proc", "/proc", "--dev", "/dev"]
    for folder in (WORK_FOLDER, "/tmp", "/dev/shm"):
        if has_sizes:
            flags += ["--size", str(spec.disk_bytes)]
        flags += ["--tmpfs", folder]
    # In a folder that code can write to, it could move a mount's parent away and put programs of its own there.
    targets = [*system_paths(spec.network), *(Path(mount.inside) for mount in spec.mounts)]
    parents = {str(Path(*path.parts[:3])) for path in targets if path.is_relative_to("/tmp") and path.parts[3:]}
    parents -= {str(path) for path in targets}
    for folder in sorted(parents):
        flags += ["--tmpfs", folder]
    flags += _system_flags(spec.network)
    for mount in mounts_of(spec):
        flags += ["--bind" if mount.writable else "--ro-bind", str(mount.source), mount.inside]
    for folder in ("/", "/dev", *parents, *map(str, hidden_folders())):
        flags += ["--remount-ro", folder]
    return flags
