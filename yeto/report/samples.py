"""The prompts and answers that a step trained on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from yeto.algorithms.advantages import step_advantages
from yeto.errors import BadInput
from yeto.exchange.entries import GroupPlace
from yeto.exchange.history import find_step
from yeto.exchange.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.exchange.records import Malformed, require_digest
from yeto.exchange.samples import Group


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
            rows[group.row].messages,
            rows[group.row].ground_truth,
            answer.text,
            answer.reward,
            advantage,
            len(answer.tokens),
            answer.truncated,
            answer.extras,
        )
        for group, advantages in zip(groups, step_advantages(step, groups, state.spec.job_at(number)), strict=True)
        for answer, advantage in zip(group.answers, advantages, strict=True)
    ]
