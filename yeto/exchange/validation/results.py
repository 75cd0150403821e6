"""What the samplers found on the held-out rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import Field

from yeto.exchange.journal.entries import ValidationPart
from yeto.exchange.journal.launch import Launch
from yeto.exchange.prompts import StoredRows
from yeto.exchange.records import Part, Record, read_if_whole
from yeto.exchange.run import Run
from yeto.exchange.samples import Answer, Group

_SQUARES = "reward_squares"


class Findings(Record):
    part: ValidationPart
    release: int
    """The step of the release that answered. It is later than asked for if that one could no longer be built."""
    sums: dict[str, dict[str, float]] = Field(default_factory=dict)
    """By data source, over its rows."""
    problem: str | None = None
    """Why nothing could be measured."""
    basis: str = ""
    """The launch's `validation_basis`. Earlier versions of yeto stored none."""


class HeldOutAnswer(Part):
    row: int
    """From 1, among the held-out rows."""
    data_source: str
    prompt: list[dict[str, Any]]
    ground_truth: Any
    answer: str
    reward: float
    tokens: int
    truncated: bool
    extras: dict[str, float]
    turn_rewards: list[float]
    failure: str | None = None
    """Why it got `rollout.failure_reward`."""
    incident: str | None = None


class HeldOutAnswers(Record):
    """One validation part's answers, with their prompts, since a later launch may hold out other rows."""

    format: str
    answers: list[HeldOutAnswer]


def held_out_answers(rows: StoredRows, groups: Iterable[Group]) -> list[HeldOutAnswer]:
    return [
        HeldOutAnswer(
            row=group.row + 1,
            data_source=rows[group.row].data_source,
            prompt=answer.opening or rows[group.row].messages,
            ground_truth=rows[group.row].ground_truth,
            answer=answer.text,
            reward=answer.reward,
            tokens=answer.length,
            truncated=answer.truncated,
            extras=answer.extras,
            turn_rewards=answer.turn_rewards,
            failure=answer.failure,
            incident=answer.incident,
        )
        for group in groups
        for answer in group.answers
    ]


def answers_folder(run: Run, step: int | None = None) -> str:
    return f"{run.folder}/validation-answers" + ("" if step is None else f"/{step:010d}")


def write_answers(run: Run, part: ValidationPart, answers: list[HeldOutAnswer]) -> None:
    key = f"{answers_folder(run, part.step)}/{part.format}-{part.part:05d}"
    run.store.put(key, HeldOutAnswers(format=part.format, answers=answers).encode())


def pass_at(k: int, answers: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k answers is correct."""
    return 1 - math.comb(answers - correct, k) / math.comb(answers, k)


def _is_correct(answer: Answer) -> bool:
    return not answer.failure and answer.extras.get("acc", answer.reward) > 0.5


def add_up(groups: Iterable[tuple[str, Group]]) -> dict[str, dict[str, float]]:
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for source, group in groups:
        count = len(group.answers)
        source_sums = sums[source]
        source_sums["rows" if count else "dropped"] += 1
        source_sums["failed"] += sum(bool(answer.failure) for answer in group.answers)
        mean = sum(answer.reward for answer in group.answers) / max(count, 1)
        source_sums["reward"] += mean
        source_sums[_SQUARES] += mean * mean
        source_sums["tokens"] += sum(answer.length for answer in group.answers) / max(count, 1)
        for k in {count, *(2**power for power in range(count.bit_length()))} - {0}:
            source_sums[f"pass@{k}"] += pass_at(k, count, sum(map(_is_correct, group.answers)))
    return sums


def write_findings(
    run: Run, spec: Launch, part: ValidationPart, release: int, sums: dict[str, dict[str, float]]
) -> None:
    """Store one part's sums. The first part also counts the held-out rows that the launch left out."""
    sums = dict(sums)
    if part.part == 0:
        for source, count in spec.held_out_lacks.items():
            sums[source] = sums.get(source, {}) | {"left_out": count}
    findings = Findings(part=part, release=release, sums=sums, basis=spec.validation_basis)
    run.store.put(findings_key(run, part), findings.encode())


def _standard_error(total: float, squares: float, rows: int) -> float | None:
    """The standard error of the mean over rows, since one row's answers are not independent."""
    if rows < 2:
        return None
    variance = max(0.0, squares - total * total / rows) / (rows - 1)
    return math.sqrt(variance / rows)


def _combine(parts: list[Findings], source: str) -> dict[str, object]:
    """One data source's means over all parts of one validation."""
    total = Counter[str]()
    for findings in parts:
        total.update(findings.sums.get(source, {}))
    counts = {name: round(total.pop(name, 0)) for name in ("rows", "dropped", "left_out", "failed")}
    rows = counts["rows"]
    squares = total.pop(_SQUARES, None)  # the first releases of yeto kept none
    errors = {} if squares is None else {"standard_error": _standard_error(total["reward"], squares, rows)}
    return {
        "step": parts[0].part.step,
        "release": max(findings.release for findings in parts),
        "format": parts[0].part.format,
        "data_source": source,
        "basis": parts[0].basis,
        **counts,
        **{name: value / rows if rows else None for name, value in total.items()},
        **errors,
    }


def read_validations(run: Run, steps: Iterable[int] | None = None) -> list[dict[str, object]]:
    """A record for each step, format and data source whose parts are all in."""
    folders = ["validations"] if steps is None else [f"validations/{step:010d}" for step in steps]
    keys = [listed.key for folder in folders for listed in run.store.objects(f"{run.folder}/{folder}")]
    validations: dict[tuple[int, str], list[Findings]] = defaultdict(list)
    with ThreadPoolExecutor(16) as pool:
        for findings in filter(None, pool.map(lambda key: read_if_whole(Findings, run.store, key), keys)):
            validations[findings.part.step, findings.part.format].append(findings)
    records = []
    for parts in validations.values():
        is_whole = len(parts) >= parts[0].part.parts and not any(findings.problem for findings in parts)
        has_one_basis = len({findings.basis for findings in parts} - {""}) <= 1  # a launch may have come between
        if is_whole and has_one_basis:
            sources = sorted({source for findings in parts for source in findings.sums})
            records += [_combine(parts, source) for source in sources]
    return records


def findings_key(run: Run, part: ValidationPart) -> str:
    return f"{run.folder}/validations/{part.step:010d}/{part.format}-{part.part:05d}"
