"""The prompts and answers that a step trained on, and those of its validation."""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from yeto.errors import BadInput, some
from yeto.exchange.history.steps import StepHistory
from yeto.exchange.journal.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.exchange.records import require
from yeto.exchange.validation.results import HeldOutAnswers, answers_folder
from yeto.report.conversations import texts_of
from yeto.report.past_steps import answers_are_gone, histories, taken_steps
from yeto.tasks.harbor.task import task_in

log = logging.getLogger(__name__)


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
    data_source: str = ""
    chat: list[dict[str, Any]] = field(default_factory=list)
    """An episode's messages, each with the place of its `parent`."""
    side: str | None = None
    """`chosen` or `rejected`, for one of a pair."""
    incident: str | None = None
    """What went wrong in its episode, which was scored all the same."""


@dataclass(frozen=True)
class Search:
    """What a sample must have. Texts match in any case."""

    text: str | None = None
    """In the answer, or in any of an episode's messages."""
    source: str | None = None
    row: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None

    def matches(self, sample: Mapping[str, Any]) -> bool:
        if self.source not in (None, sample["data_source"]) or self.row not in (None, sample["row"]):
            return False
        if self.min_reward is not None and sample["reward"] < self.min_reward:
            return False
        if self.max_reward is not None and sample["reward"] > self.max_reward:
            return False
        if self.text is None:
            return True
        texts = [sample["answer"], *(text for message in sample.get("chat", ()) for text in texts_of(message))]
        return any(self.text.casefold() in text.casefold() for text in texts)


def marks_of(sample: Mapping[str, Any]) -> str:
    """How the answer ended, if not as usual, to stand after its score."""
    marks = ["truncated" if sample["truncated"] else None, sample.get("failure"), sample.get("incident")]
    return "".join(f" [{mark}]" for mark in marks if mark)


def shown_truth(truth: object) -> object:
    """A Harbor row's truth holds the task's files, for which its name stands."""
    task = task_in(truth)
    return task.name if task else truth


def validation_samples(journal: Journal, wanted: range | None) -> Iterator[dict[str, Any]]:
    """In every format that was scored. The default is the last step that was validated."""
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
    chosen = steps[-1:] if wanted is None else [step for step in steps if step in wanted]
    if not chosen:
        raise BadInput(f"The run {run.name} has held-out answers only of step {some(steps, 20)}. Name one of those.")
    for step in chosen:
        keys = [listed.key for listed in run.store.objects(answers_folder(run, step))]
        with ThreadPoolExecutor(16) as pool:
            parts = list(pool.map(lambda key: require(HeldOutAnswers, run.store, key), keys))
        samples = [
            {
                "step": step,
                "format": part.format,
                **answer.model_dump(),
                "ground_truth": shown_truth(answer.ground_truth),
            }
            for part in parts
            for answer in part.answers
        ]
        yield from sorted(samples, key=lambda sample: (sample["row"], sample["format"]))


def samples_in(history: StepHistory, rows: StoredRows) -> Iterator[Sample]:
    for group in history.groups:
        row = rows[group.row]
        truth = shown_truth(row.ground_truth)
        for answer in group.answers:
            yield Sample(
                step=history.step,
                row=group.row + 1,
                island=group.island,
                prompt=answer.opening or row.messages,
                ground_truth=truth,
                answer=answer.text,
                reward=answer.reward,
                advantage=answer.advantage,
                tokens=answer.length,
                truncated=answer.truncated,
                extras=answer.extras,
                turn_rewards=answer.turn_rewards,
                failure=answer.failure,
                incident=answer.incident,
                data_source=group.data_source,
                chat=[entry.model_dump() for entry in answer.chat],
            )


def _as_side(sample: Sample) -> Sample:
    """A pair's row ends with the chosen answer, and the rewards 1 and 0 only tell its two sides apart."""
    return replace(sample, prompt=sample.prompt[:-1], side="chosen" if sample.reward else "rejected")


def trained_samples(journal: Journal, wanted: range | None) -> Iterator[Sample]:
    """Step by step. The default is the last step."""
    state = journal.refresh()
    steps = taken_steps(journal, wanted or range(state.entered_steps, state.entered_steps + 1))
    rows = StoredRows(journal.run, state.spec.data)
    missing = set(steps)
    for history in histories(journal, steps):
        missing.discard(history.step)
        samples = samples_in(history, rows)
        yield from map(_as_side, samples) if state.spec.job.method.compares_answers else samples
    if len(missing) == len(steps):
        raise answers_are_gone(journal, steps)
    if missing:
        log.warning("The answers of step %s are gone, and were not searched.", some(sorted(missing)))


def read_samples(journal: Journal, number: int | None) -> list[Sample]:
    return list(trained_samples(journal, None if number is None else range(number, number + 1)))
