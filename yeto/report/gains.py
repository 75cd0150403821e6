"""The base model against a step's result, on the held-out rows, for each format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from yeto.exchange.entries import Launch
from yeto.exchange.run import Run
from yeto.exchange.validations import read_validations


@dataclass(frozen=True)
class Score:
    reward: float | None
    standard_error: float | None
    tokens: float | None
    """In the mean answer."""
    loss: float | None = None


@dataclass(frozen=True)
class Gain:
    format: str
    data_source: str | None
    base: Score | None
    """Of the weights that the run began with. None if it was not measured."""
    result: Score | None
    measure: str = "reward"
    """Or `loss`, for sft."""


def score_text(reward: float | None, standard_error: float | None) -> str:
    if reward is None:
        return "not measured"
    return f"{reward:.3f}" if standard_error is None else f"{reward:.3f} ± {standard_error:.3f}"


def gains(run: Run, spec: Launch, step: int, more_formats: Sequence[str] = ()) -> list[Gain]:
    """BF16 comes first, as the weights that a user takes away."""
    base_step = spec.first_step - 1
    records: list[dict[str, Any]] = read_validations(run, {base_step, step})
    scores = {
        (record["format"], record["data_source"], record["step"]): Score(
            record.get("reward"), record.get("standard_error"), record.get("tokens"), record.get("loss")
        )
        for record in records
        if record["rows"] and record["release"] == record["step"]
    }
    sources = sorted({source for _, source, _ in scores}) or [None]
    measure = "loss" if spec.job.is_sft else "reward"
    return [
        Gain(format, source, scores.get((format, source, base_step)), scores.get((format, source, step)), measure)
        for format in dict.fromkeys(["bf16", *more_formats, *spec.served_formats])
        for source in sources
    ]
