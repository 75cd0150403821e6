"""The built-in environment of Harbor tasks: a shell in the task's sandbox, until a turn calls no tool."""

import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from yeto.config.sections.tools import ToolsConfig
from yeto.exchange.prompts import Row
from yeto.sandbox.box import Box
from yeto.sandbox.sandboxes import Sandboxes
from yeto.sandbox.spec import Done, SandboxFault
from yeto.tasks.chat.messages import Message
from yeto.tasks.environments.observation import Observation
from yeto.tasks.harbor.task import Task, task_in
from yeto.tasks.workers.process import CallFailed

_SHELL = {
    "name": "shell",
    "description": "Run a command with bash, and get its output. Files stay, but each command gets a new shell. "
    "Answer without a call when the task is done.",
    "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
}
BEGINNING = Observation(tools=[{"type": "function", "function": _SHELL}], method_tools=["shell"])


@contextlib.contextmanager
def _as_failed_call(task: Task) -> Iterator[None]:
    """The episode's turns are then put to a fresh sandbox, which shows whether they were to blame."""
    try:
        yield
    except SandboxFault as fault:
        raise CallFailed(f"the task {task.name}: {fault}", was_raised=True) from None


def _told(done: Done) -> str:
    if done.limit:
        return f"{done.stdout}\n[ended at the limit of {done.limit}]".lstrip()
    output = done.stdout + done.stderr
    return f"{output}\n[exit code {done.exit_code}]".lstrip() if done.exit_code or not output else output


class ShellSession:
    """Only the commands' time counts against the task's limit. A busy sampler's is not the model's doing."""

    def __init__(self, task: Task, sandboxes: Sandboxes, settings: ToolsConfig) -> None:
        self._task = task
        self._sandboxes = sandboxes
        self._timeout_s = settings.timeout_s
        self._left_s = task.agent_timeout_s or math.inf
        self.box: Box | None = None

    async def reset(self) -> Observation:
        with _as_failed_call(self._task):
            self.box = await self._task.start(self._sandboxes)
        return BEGINNING

    async def use(self, name: str, arguments: dict[str, Any]) -> str:
        assert self.box
        command = arguments.get("command")
        if not isinstance(command, str):
            return "Error: `command` must be a text."
        if self._left_s <= 0:
            return "Error: the task's time is up."
        started = time.monotonic()
        with _as_failed_call(self._task):
            script = ["bash", "-c", f"exec 2>&1\n{command}"]
            done = await self.box.run(script, timeout_s=min(self._timeout_s, self._left_s))
        self._left_s -= time.monotonic() - started
        return _told(done)

    async def step(self, message: Message) -> Observation:
        if not message.get("tool_calls"):
            return await self.finish()
        mistakes = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Error: the only tool is `shell`."}
            for call in message["tool_calls"]
        ]
        return Observation(messages=mistakes)

    async def finish(self) -> Observation:
        assert self.box
        with _as_failed_call(self._task):
            scores, no_reward = await self._task.verify(self.box)
        return Observation(reward=scores.pop("score"), metrics=scores, done=True, incident=no_reward)


@contextlib.asynccontextmanager
async def open_shell(row: Row, sandboxes: Sandboxes, settings: ToolsConfig) -> AsyncIterator[ShellSession]:
    task = task_in(row.ground_truth)
    if task is None:
        raise CallFailed(f"a row of {row.data_source} is no Harbor task. Give it another data_source")
    session = ShellSession(task, sandboxes, settings)
    try:
        yield session
    finally:
        if session.box:
            await session.box.close()
