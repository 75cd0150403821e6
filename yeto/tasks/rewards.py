"""Scores answers, by the reward that each row's data source selects."""

from collections import deque
from collections.abc import Mapping

from yeto.config.job import Job
from yeto.errors import YetoError
from yeto.exchange.prompts import Row
from yeto.tasks.built_in import BY_SOURCE
from yeto.tasks.workers import CallFailed, WorkerPool

_WINDOW = 128
"""The last calls, of which most must not fail."""


def selection(job: Job) -> Mapping[str, str] | None:
    """By data source, unless one reward serves all."""
    if isinstance(job.reward, str):
        return BY_SOURCE if job.reward.lower() == "auto" else None
    return job.reward


def reward_for(job: Job, source: str) -> str:
    table = selection(job)
    return table[source] if table else str(job.reward)


class Rewards:
    """`places` gives a function's name on this node, where that differs from the job's."""

    def __init__(
        self, job: Job, places: Mapping[str, str], *, quiet: bool = False, env: Mapping[str, str] | None = None
    ) -> None:
        self._job = job
        self._places = places
        settings = job.rollout
        self.pool = WorkerPool(
            settings.reward_timeout_s,
            "rollout.reward_timeout_s",
            settings.reward_workers,
            quiet=quiet,
            memory_gib=settings.reward_memory_gib,
            env=env,
        )
        self._recent: deque[CallFailed | None] = deque(maxlen=_WINDOW)

    async def score(self, row: Row, answer: str) -> dict[str, float]:
        """The `score`, and any other numbers."""
        name = reward_for(self._job, row.data_source)
        arguments = {"solution_str": answer, **row.model_dump(mode="json", exclude={"messages", "images"})}
        try:
            scores: dict[str, float] = await self.pool.call("score", self._places.get(name, name), arguments)
        except CallFailed as failure:
            self._recent.append(failure)
            count = sum(map(bool, self._recent))
            if count > _WINDOW // 2:
                raise YetoError(
                    f"The reward failed in {count} of its last {len(self._recent)} calls. The last time:\n"
                    f"{failure.traceback}{failure.error}"
                ) from None
            raise
        self._recent.append(None)
        return scores
