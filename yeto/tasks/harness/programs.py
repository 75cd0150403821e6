"""The three ways in which a harness runs: as a function, as a command, and as a command in a sandbox."""

import asyncio
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.config.secrets import masked
from yeto.exchange.prompts import Row
from yeto.processes import CLEAN_UP_S
from yeto.sandbox.box import Box
from yeto.sandbox.sandboxes import Sandboxes
from yeto.sandbox.spec import Mount, SandboxFault
from yeto.sandbox.system import SYSTEM_PATH, program_access
from yeto.tasks.gateway.server import Gateway
from yeto.tasks.harbor.task import task_in
from yeto.tasks.harness.files import COMMAND, named_files
from yeto.tasks.harness.outcome import Ending, command_ending
from yeto.tasks.harness.rows import task_text, without_truth
from yeto.tasks.workers.pool import memory_setting, sandbox_setting
from yeto.tasks.workers.process import LOAD_S, CallFailed, Program, WorkerProcess
from yeto.user_code import file_of

QUIET_AGENTS = {
    "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
"""Otherwise these agents would call their makers in every episode, some with the whole chat."""
_WORD = re.compile(r"[\w./+-]+")
_REPLY_BYTES = 16 << 20
_ERRORS_READ = 1 << 16
_A_YEAR_S = 365 * 86400


@dataclass(frozen=True)
class Play:
    """One episode, as its program needs it."""

    row: Row
    columns: dict[str, Any]
    gateway: Gateway
    key: str
    in_time: Callable[["asyncio.Future[Any]"], Awaitable[bool]]
    """Waits for the program, and tells whether it ended within the episode's limits. The key works no longer."""


def _api_variables(url: str, key: str) -> dict[str, str]:
    openai = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": key}
    return openai | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}


def _without_proxy(env: Mapping[str, str]) -> dict[str, str]:
    """A node's proxy cannot reach the gateway, and must not see the chats."""
    hosts = ",".join(filter(None, (env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1")))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _tail(file: Path) -> str:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        opened.seek(max(0, file.stat().st_size - _ERRORS_READ))
        return str(masked(opened.read().decode(errors="replace")))
    return ""


class Programs:
    """Runs a job's harness. `places` has the names of its files on this node."""

    def __init__(
        self, job: Job, places: Mapping[str, str], scratch: Path, *, quiet: bool, env: Mapping[str, str]
    ) -> None:
        assert job.harness
        self._job = job
        self._scratch = scratch
        self._function = job.harness.function and places.get(job.harness.function, job.harness.function)
        self._code_folder = Path(places.get(COMMAND, job.harness.folder))
        self._files = named_files(job.harness, self._code_folder)
        self._argv = [str(self._files.get(word, word)) for word in job.harness.command]
        if COMMAND in places and job.harness.command[0] in self._files:
            Path(self._argv[0]).chmod(0o755)  # a file travels without its mode
        file = file_of(self._function or "")
        variables = {**QUIET_AGENTS, **env, **_without_proxy({**os.environ, **env})}
        variables |= {**memory_setting(job.rollout.reward_memory_gib), **sandbox_setting(job)}
        folder = file.parent if file and job.files else None
        self._host_program = Program(["yeto.tasks.harness.host"], variables, folder, quiet, _REPLY_BYTES)
        self._path = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.environ.get("PATH", ""))])
        self._host: WorkerProcess | None = None
        self._starting = asyncio.Lock()
        self._sandboxes = Sandboxes(job.sandbox)

    async def run(self, play: Play) -> Ending:
        """Raises SandboxFault, or CallFailed if the program cannot be started."""
        if not self._function and (self._job.sandbox or task_in(play.row.ground_truth)):
            return await self._run_in_sandbox(play)
        folder = Path(tempfile.mkdtemp(prefix="episode-", dir=self._scratch))
        try:
            return await (self._run_function if self._function else self._run_command)(play, folder)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)  # it may hold a whole repository

    async def _run_function(self, play: Play, folder: Path) -> Ending:
        arguments = {"row": play.columns, "base_url": f"{play.gateway.url}/v1", "api_key": play.key}
        task = task_in(play.row.ground_truth)
        grace_s = CLEAN_UP_S + (task.verifier_timeout_s if task else 0)
        request = [self._function, arguments, play.row.ground_truth]
        ending = await self._run_on_host(play, "function", folder, request, grace_s)
        if ending.sandbox_fault:
            raise SandboxFault(ending.sandbox_fault)
        if ending.exit_code is not None:
            ending.failure = {"error": f"its process died, with status {ending.exit_code}", "was_cut_off": True}
        return ending

    async def _run_command(self, play: Play, folder: Path) -> Ending:
        result = folder / "result"
        (folder / "work").mkdir()
        (folder / "row.json").write_text(json.dumps(play.columns))
        (folder / "input").write_bytes(task_text(play.row).encode())
        env = _api_variables(play.gateway.url, play.key)
        env |= {"PATH": self._path, "YETO_ROW": str(folder / "row.json"), "YETO_RESULT": str(result)}
        ran = await self._run_on_host(play, "command", folder, [self._argv, env], CLEAN_UP_S)
        written = result.read_bytes() if result.is_file() else None
        ending = command_ending(ran.exit_code or 0, _tail(folder / "errors"), written)
        ending.was_stopped = ran.was_stopped
        return ending

    async def _run_on_host(self, play: Play, kind: str, folder: Path, arguments: list[Any], grace_s: float) -> Ending:
        host = await self._ready_host()
        running = asyncio.create_task(host.call([kind, str(folder), *arguments], _A_YEAR_S, "a year"))
        was_stopped = True
        try:
            was_stopped = not await play.in_time(running)
        finally:
            for number, patience_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, None)):
                if not running.done():
                    await host.call(["signal", str(folder), number], _A_YEAR_S, "a year")
                    await asyncio.wait([running], timeout=patience_s)
        return Ending(**running.result() | {"was_stopped": was_stopped})

    async def _ready_host(self) -> WorkerProcess:
        async with self._starting:
            if not self._host or self._host.is_broken:
                await self.close()
                host = WorkerProcess(self._host_program)
                try:
                    await host.call(["load", self._function], LOAD_S, "the limit for importing it")
                except CallFailed:
                    await host.end()
                    raise
                self._host = host
            return self._host

    async def _run_in_sandbox(self, play: Play) -> Ending:
        task = task_in(play.row.ground_truth)
        has_image = bool(task or self._sandboxes.config.image)
        mounts, env = self._what_the_command_needs(has_image=has_image)
        settings = {"gateway": play.gateway.socket_path, "mounts": tuple(mounts), "limits_each_process": False}
        box = await (task.start(self._sandboxes, **settings) if task else self._sandboxes.start(**settings))
        try:
            ending = await self._run_in_box(play, box, env)
            if task:  # the model could have written any other score itself
                ending.scores, ending.no_reward = await task.verify(box)
            return ending
        finally:
            await box.close()

    def _what_the_command_needs(self, *, has_image: bool) -> tuple[list[Mount], dict[str, str]]:
        folders = {file.parent for file in self._files.values() if not file.is_relative_to(self._code_folder)}
        if self._files or self._job.files:
            folders.add(self._code_folder)
        mounts = [Mount(Path(os.path.normpath(folder))) for folder in sorted(folders)]
        if has_image:  # the program is the image's
            return mounts, {}
        installations, path = self._installations
        return [*installations, *mounts], {"PATH": path}

    @functools.cached_property
    def _installations(self) -> tuple[list[Mount], str]:
        """The node's programs that the command names, even inside a shell's line, and their PATH."""
        if not shutil.which(self._argv[0], path=self._path):
            raise CallFailed(f"FileNotFoundError: there is no program {self._argv[0]} on the node's PATH")
        words = [self._argv[0], *_WORD.findall(" ".join(self._argv[1:]))]
        programs = [word for word in dict.fromkeys(words) if shutil.which(word, path=self._path)]
        accesses = [program_access([program], {"PATH": self._path}) for program in programs]
        folders = dict.fromkeys(folder for _, env in accesses for folder in env["PATH"].split(":"))
        path = ":".join(sorted(folders, key=lambda folder: folder in SYSTEM_PATH.split(":")))
        return list(dict.fromkeys(mount for mounts, _ in accesses for mount in mounts)), path

    async def _run_in_box(self, play: Play, box: Box, env: dict[str, str]) -> Ending:
        paths = {"YETO_ROW": "/tmp/yeto-row.json", "YETO_RESULT": "/tmp/yeto-result"}
        row = json.dumps(without_truth(play.columns, play.row, self._job))
        env = QUIET_AGENTS | env | paths | _api_variables(box.gateway_url, play.key)
        running = asyncio.create_task(
            box.run(self._argv, files={paths["YETO_ROW"]: row}, stdin=task_text(play.row), env=env, timeout_s=_A_YEAR_S)
        )
        try:
            is_in_time = await play.in_time(running)
        finally:
            running.cancel()
            await asyncio.wait([running])
        try:
            written = await box.read(paths["YETO_RESULT"])
        except OSError:  # the agent has put something else there
            written = None
        if not is_in_time:
            ending = command_ending(0, "", written)
            ending.was_stopped = True
            return ending
        done = running.result()
        errors = f"It passed the sandbox's limit of {done.limit}." if done.limit else done.stderr
        return command_ending(done.exit_code, errors, written)

    async def close(self) -> None:
        if self._host:
            await self._host.end(CLEAN_UP_S)
            self._host = None
