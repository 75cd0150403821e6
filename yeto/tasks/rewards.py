"""Scores answers in worker processes, so that a reward that hangs or crashes costs one group and nothing else."""

import asyncio
import contextlib
import json
import os
import signal
import sys

from yeto.errors import YetoError
from yeto.exchange.prompts import Row


class RewardFailed(YetoError):
    def __init__(self, message: str, lacks_module: bool = False) -> None:
        super().__init__(message)
        self.lacks_module = lacks_module


class RewardPool:
    """Workers start when they are first needed. With `quiet`, their output is discarded."""

    def __init__(self, reward: str, timeout: float, workers: int = 1, *, quiet: bool = False) -> None:
        self.reward, self.timeout, self.quiet = reward, timeout, quiet
        self._free = asyncio.Semaphore(workers)
        self._idle: list[asyncio.subprocess.Process] = []

    async def score(self, row: Row, answer: str) -> float:
        arguments = {"solution_str": answer, **row.model_dump(mode="json", exclude={"messages"})}
        async with self._free:
            worker = self._idle.pop() if self._idle else await self._start()
            assert worker.stdin and worker.stdout
            line = b""
            try:
                worker.stdin.write(json.dumps(arguments).encode() + b"\n")
                line = await asyncio.wait_for(worker.stdout.readline(), self.timeout)
            except asyncio.TimeoutError:
                raise RewardFailed(f"it took longer than rollout.reward_timeout_s, {self.timeout:g} s") from None
            finally:
                if not line:
                    await _end(worker)
            if not line:
                raise RewardFailed(f"its process died, with status {worker.returncode}")
            self._idle.append(worker)
        reply = json.loads(line)
        if "error" in reply:
            raise RewardFailed(reply["error"], reply["lacks_module"])
        return float(reply["score"])

    async def _start(self) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-B", "-m", "yeto.tasks.reward_worker", self.reward),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL if self.quiet else None,
            start_new_session=True,
        )

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())


async def _end(worker: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    await worker.wait()


async def try_reward(reward: str, row: Row, timeout: float) -> float:
    """Score the row's own truth as if it were an answer."""
    pool = RewardPool(reward, timeout, quiet=True)
    try:
        return await pool.score(row, str(row.ground_truth))
    finally:
        await pool.close()
