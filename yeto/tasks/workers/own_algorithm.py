"""A user's advantage function, and the trial of it and of a user's loss. Both run in worker processes here."""

import asyncio
from collections.abc import Mapping, Sequence

from yeto.config.job import Job
from yeto.errors import YetoError
from yeto.tasks.smoke_test import refusal_for
from yeto.tasks.workers.pool import WorkerPool
from yeto.tasks.workers.process import CallFailed

_LOSS_TRIAL = "yeto.algorithms.own_loss:try_loss"
_IMPORT_S = 600
"""A loss imports torch."""


async def _advantages(pool: WorkerPool, function: str, rewards: Sequence[list[float]]) -> list[list[float]]:
    advantages: list[list[float]] = await pool.call("advantages", function, {"groups": rewards})
    return advantages


class OwnAdvantage:
    """Calls the user's advantage function in a worker process. Only one thread may use it at a time."""

    def __init__(self, job: Job, places: Mapping[str, str]) -> None:
        assert job.algorithm.advantage
        self._function = places.get(job.algorithm.advantage, job.algorithm.advantage)
        self._pool = WorkerPool(_IMPORT_S, "the limit for advantages", memory_gib=0, enters_folder=bool(job.files))
        self._loop = asyncio.new_event_loop()

    def __call__(self, rewards: Sequence[list[float]]) -> list[list[float]]:
        """The advantages of a step's groups, from their rewards."""
        try:
            return self._loop.run_until_complete(_advantages(self._pool, self._function, rewards))
        except CallFailed as failure:
            raise YetoError(f"algorithm.advantage failed:\n{failure.traceback}{failure.error}") from None


async def try_own_algorithm(job: Job, places: Mapping[str, str], env: Mapping[str, str] | None = None) -> None:
    settings = job.algorithm
    pool = WorkerPool(
        _IMPORT_S, "the limit for a trial", quiet=True, memory_gib=0, env=env, enters_folder=bool(job.files)
    )
    count = job.rollout.answers_per_prompt
    try:
        if settings.advantage:
            what = f"The advantage {settings.advantage} fails on made-up rewards"
            hint = "It gets one group's `rewards` as a list, which may all be alike, and returns an advantage for each."
            rewards = [[float(number % 2) for number in range(count)], [1.0] * count]
            await _advantages(pool, places.get(settings.advantage, settings.advantage), rewards)
        if settings.loss:
            what = f"The loss {settings.loss} fails on made-up tokens"
            hint = (
                "" if settings.needs_reference else "`ref_log_probs` is None without algorithm.reference or kl_weight."
            )
            trial = {"trial": _LOSS_TRIAL, "has_reference": settings.needs_reference}
            await pool.call("put_on_trial", places.get(settings.loss, settings.loss), trial)
    except CallFailed as failure:
        raise refusal_for(failure, what, hint) from None
    finally:
        await pool.close()
