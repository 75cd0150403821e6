"""One Harbor task as its row holds it: how its sandbox starts, and how the work in it is scored."""

import asyncio
import hashlib
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from yeto.exchange.records import Part
from yeto.sandbox.box import Box, Executable
from yeto.sandbox.runtimes.base import Image
from yeto.sandbox.sandboxes import Sandboxes
from yeto.sandbox.spec import Done, SandboxFault
from yeto.tasks.harbor.archive import files_in, unpack

TRUTH_KEY = "harbor_task"
_REWARD_FOLDER = "/logs/verifier"
_ROOT = "0"
_SETUP_S = 120
_VERIFIER_S = 600
_MOST_REWARD_BYTES = 1 << 16
_MOST_NUMBERS = 64
_MAKE_FOLDERS = "mkdir -p /logs/agent /logs/verifier /logs/artifacts && chmod 777 /logs/*"
_CLEAR = f"rm -rf /tests {_REWARD_FOLDER} && mkdir -p {_REWARD_FOLDER} && chmod 777 {_REWARD_FOLDER}"


class NoReward(Exception):
    """The verifier gave none. The text says why."""


class Phase(Part):
    """The agent's work, the verifier's or the solution's."""

    timeout_s: float | None = None
    user: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    files: str = ""
    """Packed."""


class Healthcheck(Part):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Task(Part):
    format_version: Literal[1] = 1
    name: str
    image: str | None = None
    context: str = ""
    """The packed folder with the Dockerfile, if it has no `image`."""
    build_timeout_s: float = 600
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    workdir: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    allows_network: bool = True
    healthcheck: Healthcheck | None = None
    agent: Phase = Phase()
    verifier: Phase = Phase()
    solution: Phase = Phase()
    needs_processes: bool = False
    """Whether its tests need what the agent left running. Otherwise that is ended, as it could forge the reward."""

    @property
    def agent_timeout_s(self) -> float | None:
        return self.agent.timeout_s

    @property
    def verifier_timeout_s(self) -> float:
        return self.verifier.timeout_s or _VERIFIER_S

    @property
    def digest(self) -> str:
        """Of what its folder holds."""
        return hashlib.sha256(self.model_dump_json(exclude={"name", "needs_processes"}).encode()).hexdigest()

    def as_truth(self) -> dict[str, Any]:
        return {TRUTH_KEY: self.model_dump(mode="json")}

    async def _image(self, sandboxes: Sandboxes) -> tuple[str, Image]:
        """Pull it or build it, once for each node. Tasks with the same Dockerfile and files share one."""
        runtime = await sandboxes.runtime(for_images=True)
        name = self.image or f"localhost/yeto-task:{hashlib.sha256(self.context.encode()).hexdigest()[:24]}"

        async def build() -> None:
            with tempfile.TemporaryDirectory(prefix="yeto-task-") as folder:
                await asyncio.to_thread(unpack, self.context, Path(folder))
                await runtime.build(name, Path(folder), self.build_timeout_s)

        try:
            return name, await runtime.image(name, None if self.image else build)
        except SandboxFault as fault:
            raise SandboxFault(f"its image cannot be {'pulled' if self.image else 'built'}: {fault}") from None

    async def start(self, sandboxes: Sandboxes, **changes: Any) -> Box:
        """A box that is ready for the agent, which the caller must close. `changes` are such as its `gateway`.

        Raises SandboxFault.
        """
        name, image = await self._image(sandboxes)
        usual = sandboxes.spec()
        box = await sandboxes.start(
            image=name,
            network=usual.network and self.allows_network,
            memory_bytes=(self.memory_mb or 0) << 20 or usual.memory_bytes,
            disk_bytes=(self.storage_mb or 0) << 20 or usual.disk_bytes,
            cpus=self.cpus,
            folder=self.workdir,
            user=self.agent.user,
            env=self.env,
            **{"limits_each_process": False} | changes,
        )
        try:
            await self._prepare(box, image)
        except BaseException:
            await box.close()
            raise
        return box

    async def _prepare(self, box: Box, image: Image) -> None:
        done = await box.run(["bash", "-c", _MAKE_FOLDERS], user=_ROOT, timeout_s=_SETUP_S)
        if done.exit_code:
            raise SandboxFault(f"its image cannot be prepared: {last_words(done)}")
        if image.entrypoint:  # Harbor starts an image with this command, and so runs what its entrypoint starts
            in_background = ["bash", "-c", '"$@" >/dev/null 2>&1 &', "bash", *image.entrypoint]
            await box.run([*in_background, "sh", "-c", "sleep infinity"], user=image.user or _ROOT, timeout_s=_SETUP_S)
        if self.healthcheck:
            await _wait_until_healthy(box, self.healthcheck)

    async def solve(self, box: Box) -> Done:
        """Run the task's own solution."""
        await box.write(_under("/solution", self.solution.files), user=_ROOT)
        script = ["bash", "-c", "/solution/solve.sh"]
        return await box.run(script, env=self.solution.env, timeout_s=self.agent.timeout_s or 3600)

    async def verify(self, box: Box) -> tuple[dict[str, float], str | None]:
        """The `score` with the verifier's other numbers, and why it gave none.

        The launch has seen the verifier work, so none means 0.
        """
        try:
            return await self.rewards(box) | {"no_reward": 0.0}, None
        except NoReward as cause:
            return {"score": 0.0, "no_reward": 1.0}, f"the task {self.name} has no reward, as {cause}"

    async def rewards(self, box: Box) -> dict[str, float]:
        """Run the tests. Raises NoReward."""
        alone = not self.needs_processes
        cleared = await box.run(["bash", "-c", _CLEAR], user=_ROOT, cwd="/", timeout_s=_SETUP_S, alone=alone)
        if cleared.exit_code:
            raise NoReward(f"its folders cannot be cleared: {last_words(cleared)}")
        verifier = self.verifier
        user = verifier.user or box.image_user or _ROOT
        try:
            await box.write(_under("/tests", verifier.files), user=_ROOT)
            script = ["bash", "-c", "/tests/test.sh"]
            done = await box.run(script, env=verifier.env, user=user, timeout_s=self.verifier_timeout_s)
            if done.limit:
                raise NoReward(f"its tests passed their limit of {done.limit}")
            for name in ("reward.json", "reward.txt"):
                content = await box.read(f"{_REWARD_FOLDER}/{name}", most_bytes=_MOST_REWARD_BYTES, user=_ROOT)
                if content is not None:
                    return read_rewards(name, content)
        except OSError as error:
            raise NoReward(str(error)) from None
        raise NoReward(f"its tests wrote no reward: {last_words(done)}")


def task_in(truth: Any) -> Task | None:
    """None if the truth is not a Harbor row's."""
    return Task.model_validate(truth[TRUTH_KEY]) if isinstance(truth, dict) and TRUTH_KEY in truth else None


def _under(folder: str, packed: str) -> dict[str, bytes]:
    files = files_in(packed).items()
    return {f"{folder}/{name}": Executable(content) if name.endswith(".sh") else content for name, content in files}


def last_words(done: Done) -> str:
    lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
    return lines[-1][:200] if lines else f"status {done.exit_code}"


def read_rewards(name: str, content: bytes) -> dict[str, float]:
    """Of several numbers, the one named `reward` is the score. Raises NoReward."""
    try:
        found = json.loads(content) if name.endswith(".json") else float(content)
        named = found if isinstance(found, dict) else {"reward": found}
        numbers = {key[:64]: float(value) for key, value in named.items() if isinstance(value, int | float)}
    except (ValueError, OverflowError, RecursionError):
        raise NoReward(f"its {name} holds no number") from None
    if not numbers or not all(math.isfinite(number) and abs(number) <= 1e30 for number in numbers.values()):
        raise NoReward(f"its {name} holds no finite number")
    key = next(iter(numbers)) if len(numbers) == 1 else "reward"
    if key not in numbers:
        raise NoReward(f"its {name} has several numbers, and none is named `reward`")
    score = numbers.pop(key)
    return dict(list(numbers.items())[:_MOST_NUMBERS]) | {"score": score}


async def _wait_until_healthy(box: Box, check: Healthcheck) -> None:
    """As Docker counts: failures in the start period are free."""
    free_until = time.monotonic() + check.start_period_sec
    failures = 0
    while (done := await box.run(["bash", "-c", check.command], timeout_s=check.timeout_sec)).exit_code:
        is_starting = time.monotonic() < free_until
        failures += not is_starting
        if failures >= check.retries:
            raise SandboxFault(f"its healthcheck fails: {last_words(done)}")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)
