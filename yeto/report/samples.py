"""The prompts and answers that a step trained on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from yeto.algorithms.advantages import step_advantages
from yeto.errors import BadInput
from yeto.exchange.entries import Step
from yeto.exchange.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.exchange.records import read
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


def _find_step(journal: Journal, number: int) -> Step:
    """Steps are appended in order, so the journal can be halved."""
    low = 0
    high = journal.state.step_entry + 1
    while True:
        middle = (low + high) // 2
        at, step = next(
            (at, record.entry)
            for at, record in enumerate(journal.records(middle), middle)
            if isinstance(record.entry, Step)
        )
        if step.step == number:
            return step
        low, high = (at + 1, high) if step.step < number else (low, middle)


def read_samples(journal: Journal, number: int | None) -> list[Sample]:
    run = journal.run
    state = journal.refresh()
    number = state.entered_steps if number is None else number
    if not 1 <= number <= state.entered_steps:
        raise BadInput(f"The run {run.name} has no step {number}: it has taken {state.entered_steps}.")
    step = _find_step(journal, number)
    with ThreadPoolExecutor(16) as pool:
        keys = [run.sample_key(place.shard, place.position) for place in step.groups]
        groups = [group for group in pool.map(lambda key: read(Group, run.store, key), keys) if group]
    if not groups:
        raise BadInput(f"The samples of step {number} are gone, as every kept checkpoint is later. Name a later step.")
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
        for group, advantages in zip(groups, step_advantages(step, groups, state.spec.job), strict=True)
        for answer, advantage in zip(group.answers, advantages, strict=True)
    ]
