"""What the samplers found on the held-out rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from pydantic import Field

from yeto.exchange.entries import ValidationPart
from yeto.exchange.records import Record, read_if_whole
from yeto.exchange.run import Run
from yeto.exchange.samples import Answer, Group


class Findings(Record):
    part: ValidationPart
    release: int
    """The step of the release that answered. It is later than asked for if that one could no longer be built."""
    sums: dict[str, dict[str, float]] = Field(default_factory=dict)
    """By data source, over its rows."""


def pass_at(k: int, answers: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k answers is correct."""
    return 1 - math.comb(answers - correct, k) / math.comb(answers, k)


def _is_correct(answer: Answer) -> bool:
    return answer.extras.get("acc", answer.reward) > 0.5


def add_up(groups: Iterable[tuple[str, Group]]) -> dict[str, dict[str, float]]:
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for source, group in groups:
        count = len(group.answers)
        source_sums = sums[source]
        source_sums["rows" if count else "dropped"] += 1
        source_sums["reward"] += sum(answer.reward for answer in group.answers) / max(count, 1)
        for k in {count, *(2**power for power in range(count.bit_length()))} - {0}:
            source_sums[f"pass@{k}"] += pass_at(k, count, sum(map(_is_correct, group.answers)))
    return sums


def write_findings(run: Run, findings: Findings) -> None:
    run.store.put(findings_key(run, findings.part), findings.encode())


def _combine(parts: list[Findings], source: str) -> dict[str, object]:
    """One data source's means over all parts of one validation."""
    total = Counter[str]()
    for findings in parts:
        total.update(findings.sums.get(source, {}))
    rows = round(total.pop("rows", 0))
    dropped = round(total.pop("dropped", 0))
    return {
        "step": parts[0].part.step,
        "release": max(findings.release for findings in parts),
        "format": parts[0].part.format,
        "data_source": source,
        "rows": rows,
        "dropped": dropped,
        **{name: value / rows if rows else None for name, value in total.items()},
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
        if len(parts) >= parts[0].part.parts:
            sources = sorted({source for findings in parts for source in findings.sums})
            records += [_combine(parts, source) for source in sources]
    return records


def findings_key(run: Run, part: ValidationPart) -> str:
    return f"{run.folder}/validations/{part.step:010d}/{part.format}-{part.part:05d}"
