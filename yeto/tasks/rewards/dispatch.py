"""Scores answers, by the reward that each row's data source selects."""

import asyncio
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from yeto.config.job import Job
from yeto.exchange.prompts import Row
from yeto.tasks.rewards.built_in import BY_SOURCE, reward_of_source
from yeto.tasks.workers.blame import FailureWindow, KeepsFailing, Retrier
from yeto.tasks.workers.pool import WorkerPool


def selection(job: Job) -> Mapping[str, str] | None:
    """By data source, unless one reward serves all."""
    if isinstance(job.reward, str):
        return BY_SOURCE if job.reward.lower() == "auto" else None
    return job.reward


def _selected(job: Job, source: str) -> str | None:
    if isinstance(job.reward, dict):
        return job.reward.get(source)
    return reward_of_source(source) if selection(job) else job.reward


def reward_for(job: Job, source: str) -> str:
    return str(_selected(job, source))


def has_reward(job: Job, source: str) -> bool:
    """A source with an environment needs none."""
    return _selected(job, source) is not None


def truth_as_answer(row: Row) -> str:
    """What a reward is tried on. A row for a judge may have no truth."""
    return "An answer." if row.ground_truth is None else str(row.ground_truth)


def _arguments(row: Row, answer: str, tool_turns: int) -> dict[str, Any]:
    arguments = {"solution_str": answer, **row.model_dump(mode="json", exclude={"messages", "images"})}
    arguments["extra_info"]["num_turns"] = 2 + 2 * tool_turns  # as verl counts them, with the prompt
    return arguments


def _group_arguments(row: Row, answers: Sequence[tuple[str, int]]) -> dict[str, Any]:
    singles = [_arguments(row, *answer) for answer in answers]
    return {f"{name}s": [single[name] for single in singles] for name in singles[0]}


def reward_pool(job: Job, *, quiet: bool, env: Mapping[str, str] | None, enters_folder: bool = False) -> WorkerPool:
    """Workers under the job's limits for rewards."""
    settings = job.rollout
    return WorkerPool(
        settings.reward_timeout_s,
        "rollout.reward_timeout_s",
        settings.reward_workers,
        quiet=quiet,
        memory_gib=settings.reward_memory_gib,
        env=env,
        enters_folder=enters_folder,
    )


class Rewards:
    """`places` gives a function's name on this node, where that differs from the job's.

    A `patient` one tries a failed call again, as a run needs, and raises KeepsFailing where the answer is to blame.
    A launch's trial wants the first failure.
    `samplers` share rollout.reward_calls.
    """

    def __init__(
        self,
        job: Job,
        places: Mapping[str, str],
        *,
        quiet: bool = False,
        env: Mapping[str, str] | None = None,
        patient: bool = False,
        samplers: int = 1,
    ) -> None:
        self._job = job
        self._places = places
        settings = job.rollout
        self.pool = reward_pool(job, quiet=quiet, env=env, enters_folder=bool(job.files))
        own_calls = max(1, settings.reward_calls // samplers) if settings.reward_calls else sys.maxsize
        self._room = asyncio.Semaphore(own_calls)
        self._window = FailureWindow("reward", job, samplers)
        self._is_patient = patient
        self._retriers: dict[str, Retrier] = {}
        self._takes_groups: dict[str, bool] = {}

    @property
    def outage(self) -> str | None:
        """What a reward raises, while the run waits for it."""
        return next((retrier.outage for retrier in self._retriers.values() if retrier.outage), None)

    def _function_for(self, row: Row) -> str:
        name = reward_for(self._job, row.data_source)
        return self._places.get(name, name)

    async def takes_groups(self, row: Row) -> bool:
        """Whether the row's reward scores all of a prompt's answers in one call."""
        function = self._function_for(row)
        if function not in self._takes_groups:
            self._takes_groups[function] = ":" in function and await self.pool.call("takes_groups", function, {})
        return self._takes_groups[function]

    async def score(self, row: Row, answer: str, tool_turns: int = 0) -> dict[str, float]:
        """The `score`, and any other numbers."""
        scores: dict[str, float] = await self._call("score", row, _arguments(row, answer, tool_turns))
        return scores

    async def score_group(self, row: Row, answers: Sequence[tuple[str, int]]) -> list[dict[str, float]]:
        """Each answer comes with its rounds of tool calls."""
        scores: list[dict[str, float]] = await self._call("score_group", row, _group_arguments(row, answers))
        return scores

    async def failures_in(self, row: Row, answers: Sequence[tuple[str, int]]) -> list[KeepsFailing | None]:
        """Find the answers that make a group's call fail. Each is scored among copies of the row's truth."""
        stand_ins = [(truth_as_answer(row), 0)] * (len(answers) - 1)

        async def failure_of(answer: tuple[str, int]) -> KeepsFailing | None:
            try:
                await self.score_group(row, [answer, *stand_ins])
            except KeepsFailing as failure:
                return failure
            return None

        return await asyncio.gather(*map(failure_of, answers))

    async def _attempt(self, action: str, function: str, arguments: dict[str, Any]) -> Any:
        async with self._room:
            return await self.pool.call(action, function, arguments)

    def _as_at_launch(self, action: str, row: Row) -> dict[str, Any]:
        own_truth = (truth_as_answer(row), 0)
        if action == "score":
            return _arguments(row, *own_truth)
        return _group_arguments(row, [own_truth] * self._job.rollout.answers_per_prompt)

    async def _call(self, action: str, row: Row, arguments: dict[str, Any]) -> Any:
        function = self._function_for(row)
        attempt = functools.partial(self._attempt, action, function, arguments)
        with self._window.counting():
            if not self._is_patient:
                return await attempt()
            if function not in self._retriers:
                trial = functools.partial(self._attempt, action, function, self._as_at_launch(action, row))
                self._retriers[function] = Retrier(self._job.rollout.reward_outage_s, trial)
            result = await self._retriers[function].call(attempt)
        scores = [result] if action == "score" else result
        self._retriers[function].note_success(attempt, max(each["score"] for each in scores))
        return result
