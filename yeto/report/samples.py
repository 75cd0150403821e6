"""The prompts and answers that a step trained on, and those of its validation."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from yeto.algorithms.advantages import step_advantages
from yeto.errors import BadInput, some
from yeto.exchange.journal.entries import GroupPlace
from yeto.exchange.journal.history import find_step
from yeto.exchange.journal.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.exchange.records import Malformed, require, require_digest
from yeto.exchange.samples import Group
from yeto.exchange.validation.results import HeldOutAnswers, answers_folder


@dataclass(frozen=True)
class Sample:
    step: int
    row: int
    """From 1, among the rows that were kept."""
    island: str
    prompt: list[dict[str, Any]]
    ground_truth: object
    answer: str
    reward: float
    advantage: float
    tokens: int
    truncated: bool
    extras: dict[str, float]
    turn_rewards: list[float] = field(default_factory=list)
    failure: str | None = None
    """Why it has rollout.failure_reward."""


def read_validation_samples(journal: Journal, number: int | None) -> list[dict[str, Any]]:
    """In every format that was scored. The default step is the last that was validated."""
    run = journal.run
    job = journal.refresh().spec.job
    if job.method.validates_on == "trainer":
        raise BadInput(
            f"The run {run.name} is {job.algorithm.name}, which answers nothing. "
            f"`metrics --validation` has its {job.method.measure.name}."
        )
    steps = sorted(int(name) for name in run.store.folders(answers_folder(run)) if name.isdecimal())
    if not steps:
        raise BadInput(
            f"The run {run.name} has no held-out answers. Give its job a `validation`, or wait for the first."
        )
    if number is not None and number not in steps:
        raise BadInput(f"The run {run.name} has held-out answers only of step {some(steps, 20)}. Name one of those.")
    step = steps[-1] if number is None else number
    keys = [listed.key for listed in run.store.objects(answers_folder(run, step))]
    with ThreadPoolExecutor(16) as pool:
        parts = list(pool.map(lambda key: require(HeldOutAnswers, run.store, key), keys))
    samples = [
        {"step": step, "format": part.format, **answer.model_dump()} for part in parts for answer in part.answers
    ]
    return sorted(samples, key=lambda sample: (sample["row"], sample["format"]))


def read_samples(journal: Journal, number: int | None) -> list[Sample]:
    run = journal.run
    state = journal.refresh()
    number = state.entered_steps if number is None else number
    if not state.spec.first_step <= number <= state.entered_steps:
        origin = state.spec.origin
        inherited = f", the first {origin.checkpoint.step} as the run {origin.run}" if origin else ""
        raise BadInput(f"The run {run.name} has no step {number}: it has taken {state.entered_steps}{inherited}.")
    _, step = find_step(journal, number)

    def read_group(place: GroupPlace) -> Group | None:
        try:
            return require_digest(Group, run.store, run.sample_key(place.shard, place.position), place.digest)
        except Malformed:
            return None

    with ThreadPoolExecutor(16) as pool:
        stored = list(pool.map(read_group, step.groups))
    groups = list(filter(None, stored))
    if not groups:
        raise BadInput(f"The samples of step {number} are gone, as every kept checkpoint is later. Name a later step.")
    kept_advantages = [advantages for advantages, group in zip(step.advantages, stored, strict=False) if group]
    step = step.model_copy(update={"advantages": kept_advantages})
    rows = StoredRows(run, state.spec.data)
    return [
        Sample(
            number,
            group.row + 1,
            group.island,
            answer.opening or rows[group.row].messages,
            rows[group.row].ground_truth,
            answer.text,
            answer.reward,
            advantage,
            answer.length,
            answer.truncated,
            answer.extras,
            answer.turn_rewards,
            answer.failure,
        )
        for group, advantages in zip(groups, step_advantages(step, groups, state.spec.job_at(number)), strict=True)
        for answer, advantage in zip(group.answers, advantages, strict=True)
    ]
