"""The step with the best validation, and the releases that must be kept for it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from yeto.exchange.entries import Launch
from yeto.exchange.run import Run
from yeto.exchange.state import RunState
from yeto.exchange.validations import read_validations


def best_step(run: Run, spec: Launch, steps: Iterable[int] | None = None) -> int | None:
    """By the mean reward over all held-out rows, or by sft's loss. A tie goes to the later."""
    by_step: dict[int, list[dict[str, Any]]] = defaultdict(list)
    records: list[dict[str, Any]] = read_validations(run, steps)
    for record in records:
        if record["format"] == spec.judged_format and record["rows"] and record["release"] == record["step"]:
            by_step[record["step"]].append(record)

    def rank(step: int) -> tuple[float, int]:
        total = sum(
            (-record["loss"] if spec.job.is_sft else record["reward"]) * record["rows"] for record in by_step[step]
        )
        return round(total / sum(record["rows"] for record in by_step[step]), 9), step

    return max(by_step, key=rank, default=None)


def stored_releases(run: Run, format: str) -> dict[str, int]:
    """The names of a stream's folders, oldest first, with their steps."""
    names = sorted(run.store.folders(run.stream(format)))
    return {name: int(name.partition("-")[0]) for name in names if name.partition("-")[0].isdecimal()}


def protected_releases(run: Run, state: RunState, format: str) -> set[str]:
    """Of BF16: those that a validation has yet to serve, and with checkpoint.best those that are or may be the best."""
    if format != "bf16":
        return set()
    if not state.spec.job.checkpoint.best:
        return {part.key for part in state.validations if part.format == format}
    releases = stored_releases(run, format)
    validated = {int(name) for name in run.store.folders(f"{run.folder}/validations") if name.isdecimal()}
    candidates = validated.intersection(releases.values())
    undecided = {part.step for part in state.validations}
    kept = {*undecided, best_step(run, state.spec, candidates - undecided)}
    return {name for name, step in releases.items() if step in kept}
