"""Runs a box's commands, as its process 1: no signal from inside reaches it, and all other processes end with it.

A request is its length and a marshalled dict. A reply is a fixed header and the output, so that the box's owner parses
nothing that the box could have made.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import marshal
import os
import struct
import time

from yeto.sandbox.inside.child import CANNOT_RUN, become
from yeto.sandbox.inside.events import Events
from yeto.sandbox.inside.usage import Disk, Process, is_over_memory, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LENGTH = struct.Struct("<Q")
REPLY = struct.Struct("<QiB?QQ")
"""The request's number, the exit code, the index in LIMITS, whether output was cut, and the two outputs' lengths."""
READY = struct.Struct("<8sH")
"""GREETING, and the gateway's port."""
GREETING = b"yeto box"
LIMITS = (None, "time", "memory", "processes", "disk")
_FIRST_CHECK_S = 0.02
_RAREST_CHECK_S = 0.5
_CHUNK_BYTES = 1 << 16
_PIPE_CHUNKS = 16
_SET_PARENT_DEATH_SIGNAL = 1
_SET_DUMPABLE = 4
_SET_SECUREBITS = 28
_KEEP_CAPABILITIES_ON_SETUID = 4
_AMBIENT = 47
_AMBIENT_LOWER = 3
_SETGID_SETUID_SETPCAP = (6, 7, 8)


class Output:
    """One stream of a command. Of more than `limit` bytes it keeps the start and the end."""

    def __init__(self, events: Events, limit: int) -> None:
        self._events = events
        self._limit = limit
        self._reader, self.writer = os.pipe()
        self._is_open = True
        self.kept = bytearray()
        self.was_cut = False
        os.set_blocking(self._reader, False)
        events.watch(self._reader, self._read)

    def _read(self) -> None:
        try:
            chunk = os.read(self._reader, _CHUNK_BYTES)
        except BlockingIOError:
            return
        if not chunk:
            self._events.forget(self._reader)
            os.close(self._reader)
            self._is_open = False
        self.kept += chunk
        if len(self.kept) > 2 * self._limit:
            self._cut()

    def _cut(self) -> None:
        excess = len(self.kept) - self._limit
        if excess > 0:
            del self.kept[self._limit // 2 : self._limit // 2 + excess]
            self.was_cut = True

    def finish(self) -> bytes:
        """All that was written so far. What a background process writes later is read and discarded."""
        for _ in range(_PIPE_CHUNKS):
            if self._is_open:
                self._read()
        self._cut()
        self._limit = 0
        content = bytes(self.kept)
        self.kept.clear()
        return content


class Command:
    def __init__(self, events: Events, request: "dict[str, Any]") -> None:
        self.number: int = request["number"]
        self.deadline: float = time.monotonic() + request["timeout_s"]
        self.stdout = Output(events, request["output_bytes"])
        self.stderr = Output(events, request["output_bytes"])
        self.older_sessions = {process.session for process in processes()}
        self.limit: str | None = None


class Server:
    def __init__(self, settings: "dict[str, Any]") -> None:
        self._settings = settings
        self._events = Events()
        self._requests = os.dup(0)
        self._replies = os.dup(1)
        self._commands: dict[int, Command] = {}
        self._disk = Disk(settings["writable"], settings["disk_bytes"])
        self._next_check: float | None = None
        self._check_s = _FIRST_CHECK_S
        self._wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # process 1 gets only the signals that it handles
        self._events.watch(self._wakeups, self._reap)
        self._events.watch(self._requests, self._take_request)

    def serve(self) -> None:
        port = 0
        if self._settings["gateway"]:
            from yeto.sandbox.inside.relay import Relay

            port = Relay(self._events, self._settings["gateway"]).port
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nothing, descriptor)
        self._send(READY.pack(GREETING, port))
        while True:
            moments = [command.deadline for command in self._commands.values() if not command.limit]
            if self._next_check:
                moments.append(self._next_check)
            self._events.handle(min(moments) - time.monotonic() if moments else None)
            self._apply_limits()

    def _receive(self, size: int) -> bytes:
        received = bytearray()
        while len(received) < size:
            chunk = os.read(self._requests, min(size - len(received), 1 << 20))
            if not chunk:  # the owner has closed the box, or has died
                os._exit(0)
            received += chunk
        return bytes(received)

    def _send(self, reply: bytes) -> None:
        unsent = memoryview(reply)
        while unsent:
            unsent = unsent[os.write(self._replies, unsent) :]

    def _take_request(self) -> None:
        request = marshal.loads(self._receive(*LENGTH.unpack(self._receive(LENGTH.size))))
        if "cancel" in request:
            for command in self._commands.values():
                if command.number == request["cancel"]:
                    command.deadline = 0
            return
        if request["alone"]:
            _signal_all(_signal.SIGKILL)
        command = Command(self._events, request)
        try:
            pid = os.fork()
            if not pid:
                become(request, self._settings, command.stdout.writer, command.stderr.writer)
            self._commands[pid] = command
        except OSError as error:
            command.stderr.kept += f"{error}\n".encode()
            self._reply(command, CANNOT_RUN)
        os.close(command.stdout.writer)
        os.close(command.stderr.writer)
        self._check_s = _FIRST_CHECK_S
        self._next_check = min(self._next_check or float("inf"), time.monotonic() + self._check_s)

    def _reap(self) -> None:
        os.read(self._wakeups, _CHUNK_BYTES)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid in self._commands:
                self._check_totals([])  # the disk's, or the next command would be blamed for what this one wrote
                code = os.waitstatus_to_exitcode(status)
                self._reply(self._commands.pop(pid), code if code >= 0 else 128 - code)

    def _reply(self, command: Command, exit_code: int) -> None:
        stdout = command.stdout.finish()
        stderr = command.stderr.finish()
        limit = LIMITS.index(command.limit)
        header = REPLY.pack(command.number, exit_code, limit, command.stdout.was_cut, len(stdout), len(stderr))
        self._send(header + stdout + stderr)

    def _apply_limits(self) -> None:
        now = time.monotonic()
        for pid, command in self._commands.items():
            if not command.limit and now >= command.deadline:
                command.limit = "time"
                self._end_command(pid, command)
        if self._next_check and now >= self._next_check:
            running = processes()
            self._check_totals(running)
            self._check_s = min(1.2 * self._check_s, _RAREST_CHECK_S)
            self._next_check = time.monotonic() + self._check_s if running else None

    def _end_command(self, pid: int, command: Command) -> None:
        """End it with all that it started, daemons too. What other commands started goes on."""
        spared = command.older_sessions | self._commands.keys() - {pid}
        _signal_all(_signal.SIGSTOP)  # so that none forks meanwhile
        for process in processes():
            if process.pid == pid or process.session not in spared:
                _kill(process)
        _signal_all(_signal.SIGCONT)

    def _check_totals(self, running: list[Process]) -> None:
        if sum(process.threads for process in running) > self._settings["processes"]:
            limit = "processes"
        elif is_over_memory(running, self._settings["memory_bytes"]):
            limit = "memory"
        elif self._disk.grows_past_limit():
            limit = "disk"
        else:
            return
        _signal_all(_signal.SIGKILL)
        for command in self._commands.values():
            command.limit = command.limit or limit


def _signal_all(number: int) -> None:
    try:
        os.kill(-1, number)
    except (ProcessLookupError, PermissionError):
        return


def _kill(process: Process) -> None:
    try:
        os.kill(process.pid, _signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return


def _prctl(*arguments: int) -> None:
    padded = [*arguments, 0, 0, 0, 0][:5]
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, padded)):
        raise OSError(ctypes.get_errno(), f"prctl{arguments} failed")


def _leave_root(uid: int) -> None:
    """The kernel limits no processes of the node's root. Commands keep the right to read and write what is mounted."""
    _prctl(_SET_SECUREBITS, _KEEP_CAPABILITIES_ON_SETUID)
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    for capability in _SETGID_SETUID_SETPCAP:
        _prctl(_AMBIENT, _AMBIENT_LOWER, capability)


def main(settings: "dict[str, Any]") -> None:
    # Anywhere else, a signal to all processes would reach those of the node.
    if os.getpid() != 1:
        raise SystemExit("the runtime gave the sandbox no process namespace of its own")
    with open("/proc/self/oom_score_adj", "w") as file:  # if the node runs short, a box goes before an engine
        file.write("1000")
    if settings["uid"]:
        _leave_root(settings["uid"])
    if settings["dies_with_parent"]:
        _prctl(_SET_PARENT_DEATH_SIGNAL, _signal.SIGKILL)  # after the change of user, which would clear it
    _prctl(_SET_DUMPABLE, 0)  # so that no command can trace it, or open its descriptors
    if settings["keeps_image_env"]:
        # Docker adds the proxies of the user's settings, which may hold a password.
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        settings["env"] = settings["default_env"] | kept | settings["env"]
    else:
        settings["env"] = settings["default_env"] | settings["env"]
    settings["folder"] = settings["folder"] or os.getcwd()
    os.makedirs(settings["folder"], exist_ok=True)
    Server(settings).serve()
