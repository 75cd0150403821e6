"""What the launcher asks of a node before yeto is there. This file's text is sent to it: standard library only."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import io
import os
import platform
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_GET_ADDRESS = 0x8915


def run(
    commands: list[list[str]], seconds: float, env: dict[str, str] | None = None, stdin: str = ""
) -> list[dict[str, Any]]:
    """All at once. The status is None for a command that is missing or hangs."""
    started: list[Any] = []
    for command in commands:
        try:
            program = sys.executable if command[0] == "{python}" else command[0]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            started.append(subprocess.Popen([program, *command[1:]], env={**os.environ, **(env or {})}, **pipes))
        except OSError as error:
            started.append(error)
    deadline = time.monotonic() + seconds
    results = []
    for command, process in zip(commands, started):  # noqa: B905  (a node's Python may be too old for `strict`)
        if isinstance(process, OSError):
            results.append(
                {"status": None, "missing": True, "output": f"{command[0]} cannot be run: {process.strerror}"}
            )
            continue
        try:
            output = process.communicate(stdin.encode(), max(0.1, deadline - time.monotonic()))[0]
            results.append({"status": process.returncode, "output": output[-(1 << 20) :].decode(errors="replace")})
        except subprocess.TimeoutExpired:
            process.kill()
            results.append({"status": None, "output": f"{command[0]} gave no answer within {seconds:g} s"})
    return results


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _first_match(pattern: str, path: str) -> str | None:
    found = re.search(pattern, _read(path), re.MULTILINE)
    return found[1] if found else None


def _installed_in(folder: str) -> Iterator[tuple[str, str | None]]:
    for entry in os.listdir(folder):
        stem, ending = os.path.splitext(entry)
        if ending not in (".dist-info", ".egg-info", ".egg"):
            continue
        name, *rest = stem.split("-")
        # `pip install -e` of a bare setup.py leaves no version in the folder's name.
        yield name, rest[0] if rest else _first_match(r"^Version: *(\S+)", f"{folder}/{entry}/PKG-INFO")


def _cloned_in(folder: str) -> Iterator[tuple[str, str | None]]:
    """MindSpeed's guides put plain clones on the path, which have no metadata."""
    numbers = [
        _first_match(rf"^{part} = (\d+)", f"{folder}/megatron/core/package_info.py")
        for part in ("MAJOR", "MINOR", "PATCH")
    ]
    yield "megatron-core", ".".join(filter(None, numbers))
    if os.path.isdir(f"{folder}/mindspeed"):
        yield "mindspeed", _first_match(r"^__version__ = .([\w.]+)", f"{folder}/setup.py")


def _packages() -> dict[str, str]:
    """The first of each on the path. Importing torch would take seconds, and touch the cards."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for name, version in (*_installed_in(folder), *_cloned_in(folder)):
            if version:
                versions.setdefault(name.lower().replace("_", "-").replace(".", "-"), version)
    return versions


def _preload_with_jemalloc() -> str | None:
    """LD_PRELOAD with jemalloc added, if a program runs so. A build for another page size would not."""
    preload = f"{os.environ.get('LD_PRELOAD', '')} libjemalloc.so.2".strip()
    if "malloc" in os.environ.get("LD_PRELOAD", ""):
        return None
    [result] = run([["cat", "/proc/self/maps"]], 10, {"LD_PRELOAD": preload})
    return preload if result["status"] == 0 and "/libjemalloc" in result["output"] else None


def _model_types() -> list[str]:
    """The model types that the node's transformers knows, from the text of its tables. Importing it takes seconds."""
    for folder in sys.path:
        tables = glob.glob(os.path.join(glob.escape(folder), "transformers/models/auto/*.py"))
        if tables:
            text = "".join(map(_read, tables))
            return sorted(set(re.findall(r'"(?!CONFIG_)([\w.-]+)"[,:]\s*"\w+Config"', text)))
    return []


def _interfaces() -> dict[str, str | None]:
    addresses: dict[str, str | None] = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            addresses[name] = None
            with contextlib.suppress(OSError):
                addresses[name] = socket.inet_ntoa(
                    fcntl.ioctl(sock, _GET_ADDRESS, struct.pack("256s", name.encode()))[20:24]
                )
    return addresses


def _free_port(first: int) -> int:
    for port in range(first, first + 1000):
        with contextlib.suppress(OSError), socket.socket() as sock:
            sock.bind(("", port))
            return port
    return first


def _memory_bytes() -> int:
    """The least of the machine's memory, and the limits of this process's control group and of those above it."""
    files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        while len(group) > 1:
            if not controllers:
                files.append(f"/sys/fs/cgroup{group}/memory.max")
            elif "memory" in controllers.split(","):
                files.append(f"/sys/fs/cgroup/memory{group}/memory.limit_in_bytes")
            group = os.path.dirname(group)
    limits = [int(limit) for limit in (_read(file).strip() for file in files) if limit.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _lockable_bytes() -> int:
    """-1 for no limit. The limit does not bind the machine's real root, who has CAP_IPC_LOCK."""
    capabilities = re.search(r"CapEff:\s*([0-9a-f]+)", _read("/proc/self/status"))
    has_ipc_lock = capabilities is not None and int(capabilities[1], 16) >> 14 & 1
    is_in_hosts_namespace = _read("/proc/self/uid_map").split() == ["0", "0", "4294967295"]
    return -1 if has_ipc_lock and is_in_hosts_namespace else resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]


def _can_start_threads() -> bool:
    try:
        threading.Thread().start()
    except RuntimeError:
        return False
    return True


def _ephemeral_port() -> int:
    with socket.socket() as sock:
        sock.bind(("", 0))
        return int(sock.getsockname()[1])


def _cann_version() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home:
        return None
    for name in (
        f"{platform.machine()}-linux/ascend_toolkit_install.info",
        "ascend_toolkit_install.info",
        "compiler/version.info",
    ):
        for line in _read(f"{home}/{name}").splitlines():
            if line.lower().startswith("version="):
                return line.partition("=")[2].strip()
    return None


def inspect(commands: list[list[str]], first_port: int, paths: list[str], first_hccl_port: int = 0) -> dict[str, Any]:
    work = existing = os.path.abspath(os.environ["YETO_WORK"])
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    return {
        "outputs": run(commands, 60),
        "hostname": socket.gethostname(),
        "python": platform.python_version(),
        "system": platform.system(),
        "machine": platform.machine(),
        "glibc": platform.libc_ver()[1],
        "packages": _packages(),
        "model_types": _model_types(),
        "cann": _cann_version(),
        "memory_bytes": _memory_bytes(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1,
        "work_dir": work,
        "writable": os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK),
        "free_bytes": shutil.disk_usage(existing).free,
        "deployed": os.listdir(f"{work}/shipped") if os.path.isdir(f"{work}/shipped") else [],
        "interfaces": _interfaces(),
        "ssh_address": [*os.environ.get("SSH_CONNECTION", "").split()[2:3], None][0],
        "free_port": _free_port(first_port),
        "present": [path for path in paths if os.path.exists(path) or shutil.which(path)],
        "ephemeral_port": _ephemeral_port(),
        "hccl_port": _free_port(first_hccl_port),
        "can_start_threads": _can_start_threads(),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "locked_bytes": _lockable_bytes(),
        "logout": os.environ.get("YETO_LOGOUT", ""),
        "visible_devices": {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")},
        "set_variables": sorted(os.environ),
        "preload_with_jemalloc": _preload_with_jemalloc(),
        "time": time.time(),
    }


def unpack(name: str) -> None:
    """The zip file on stdin becomes `shipped/NAME`, whole or not at all."""
    import zipfile

    folder = os.path.join(os.environ["YETO_WORK"], "shipped", name)
    scratch = f"{folder}.{os.urandom(4).hex()}"
    payload = sys.stdin.buffer.read()
    if os.path.isdir(folder):  # a node that shares this folder was faster
        return
    try:
        zipfile.ZipFile(io.BytesIO(payload)).extractall(scratch)
        with contextlib.suppress(OSError):
            os.rename(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def discard(name: str) -> None:
    """Remove `shipped/NAME`, and the folders above it if nothing else is in them."""
    work = os.environ["YETO_WORK"]
    shutil.rmtree(f"{work}/shipped/{name}", ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(f"{work}/shipped")
        os.rmdir(work)


def exists(path: str) -> bool:
    return os.path.exists(path)


def write_files(folder: str, files: dict[str, str], fresh: bool = False) -> None:
    """`fresh` first removes what a pruned run of the same name has left there."""
    if fresh:
        shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    for name, text in files.items():
        path = os.path.join(folder, name)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(f"{path}.new", path)


def replace_file(path: str, text: str) -> None:
    """Only if it exists. `path` starts from the work folder."""
    folder, name = os.path.split(os.path.join(os.environ["YETO_WORK"], path))
    if os.path.exists(os.path.join(folder, name)):
        write_files(folder, {name: text})


def _marks(variable: str) -> Iterator[tuple[int, str]]:
    """Each process that has the variable, with its value."""
    prefix = f"{variable}=".encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
            for entry in environment.read().split(b"\0"):
                if entry.startswith(prefix):
                    yield int(pid), os.fsdecode(entry[len(prefix) :])


def read_log(folder: str) -> str:
    return _read(f"{folder}/agent.log")[-4000:]


def sweep(variable: str, run: str, last_launch: int | None = None) -> int:
    """Kill the processes of the run's launches up to `last_launch`, and no others. Returns their number."""
    folder = os.path.abspath(f"{os.environ['YETO_WORK']}/runs/{run}")

    def is_over(path: str) -> bool:
        parent, name = os.path.split(path)
        launch = re.fullmatch(r"launch-(\d+)", name)
        is_newer = launch is not None and last_launch is not None and int(launch[1]) > last_launch
        return parent == folder and not is_newer

    killed: set[int] = set()
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline and (pids := {pid for pid, path in _marks(variable) if is_over(path)}):
        killed |= pids
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    for path in filter(is_over, glob.glob(f"{glob.escape(folder)}/*")):
        shutil.rmtree(path, ignore_errors=True)  # its releases are large, and its logs in the store
    return len(killed)


def listen(port: int, peers: int, seconds: float) -> None:
    with socket.create_server(("", port), backlog=peers) as server, contextlib.suppress(socket.timeout):
        server.settimeout(seconds)
        for _ in range(peers):
            with server.accept()[0] as peer:
                peer.sendall(b"yeto")


def reach(address: str, port: int, seconds: float) -> str | None:
    """Why the listener can't be reached, if it can't."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((address, port), timeout=3) as connection:
                return None if connection.recv(4) == b"yeto" else "something else answers there"
        except OSError as error:
            if time.monotonic() > deadline:
                return str(error)
            time.sleep(0.1)


def meet(own_ports: list[int], address: str, ports: list[int], seconds: float) -> list[str | None]:
    """Listen for one peer on each of `own_ports`, and meanwhile `reach` each of another's `ports`."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(own_ports) + len(ports)) as pool:
        for port in own_ports:
            pool.submit(listen, port, 1, seconds)
        return list(pool.map(lambda port: reach(address, port, seconds), ports))
