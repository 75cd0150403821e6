"""A run's weights as a checkpoint folder. In a format that the run published, the very files that were served."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yeto.errors import BadInput, YetoError, quoted, some, suggestion
from yeto.exchange.best import best_step, stored_releases
from yeto.exchange.journal import Journal
from yeto.exchange.records import Malformed
from yeto.exchange.releases.checking import published_manifest
from yeto.exchange.releases.manifest import MANIFEST, Stream
from yeto.exchange.releases.mirror import Mirror
from yeto.exchange.run import STREAMS, Run
from yeto.exchange.state import RunState
from yeto.exchange.validations import read_validations
from yeto.quant.convert import requant
from yeto.report.gains import Gain, gains


@dataclass(frozen=True)
class Export:
    format: str
    step: int
    digest: str
    """Of the release that it is, or was converted from."""
    awq_folded: bool
    grid: str | None
    trained_steps: int
    validation: list[dict[str, object]]
    """Of that step, in each format that a sampler served."""
    gains: list[Gain] = field(default_factory=list)


def _kept(stream: Stream, newest: str) -> dict[int, str]:
    kept: dict[int, str] = {}
    release: str | None = newest
    try:
        while release:
            manifest = stream.manifest(release)
            kept.setdefault(manifest.step, release)
            release = manifest.previous
    except Malformed:
        pass  # pruned from here back
    return kept


def _kept_steps(run: Run, state: RunState, format: str) -> dict[int, str]:
    """The chain behind the newest release, and the full ones that were kept from before it, such as the best."""
    if format not in state.releases:
        return {}
    stream = Stream(run.store, run.stream(format))
    kept = _kept(stream, state.releases[format].key)
    for release, step in reversed(stored_releases(run, format).items()):
        if step < min(kept, default=0) and run.store.size(stream.key(release, MANIFEST)) is not None:
            kept[step] = release
    return kept


def chosen_step(run: Run, state: RunState, step: int | str) -> int:
    if isinstance(step, int) or (step.isascii() and step.isdecimal() and len(step) < 12):
        return int(step)
    if step.strip().lower() != "best":
        raise BadInput(f"--step {quoted(step)}: must be a step's number, or `best`.")
    best = best_step(run, state.spec)
    if best is None:
        raise BadInput(f"The run {run.name} has no validation to choose the best step by. Name a step.")
    return best


def _find_release(run: Run, state: RunState, format: str, step: int | str | None) -> tuple[str, str]:
    """The format of the stream to read, and the release. What a stream lacks is converted from BF16."""
    source = format if format in state.releases else "bf16"
    newest = state.releases.get(source)
    is_only_base = newest and source not in state.spec.formats and newest.step < state.spec.first_step
    if not newest or (is_only_base and step is None):
        others = [name for name in state.releases if name != source]
        raise BadInput(
            f"The run {run.name} has no {format} weights yet, only {some(others) or 'its base model'}. BF16 is "
            "kept at each checkpoint, at a stop and at the end. Wait for one, or give --format."
        )
    if step is None:
        return source, newest.key
    number = chosen_step(run, state, step)
    for candidate in dict.fromkeys([source, "bf16"]):
        kept = _kept_steps(run, state, candidate)
        if number in kept:
            return candidate, kept[number]
    advice = "" if str(step).isdecimal() else " That step is the best, and checkpoint.best would have kept it."
    raise BadInput(
        f"The store has no release of step {number} in {source}, only of {some(_kept_steps(run, state, source), 8)}. "
        f"Name one of those.{advice}"
    )


def require_empty(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination}: is not empty. Name a new or empty folder.")


def export_release(journal: Journal, destination: Path, format: Any, step: int | str | None) -> Export:
    """`step` may be `best`."""
    run = journal.run
    state = journal.look_for_gaps()
    if format not in STREAMS:
        raise BadInput(f"There is no format {format!r}. {suggestion(format, STREAMS)}")
    source, release = _find_release(run, state, format, step)
    require_empty(destination)
    stream = Stream(run.store, run.stream(source))
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".yeto-export-", dir=destination.parent) as scratch:
        try:
            if step is None:
                published_manifest(stream, state.releases[source])
            copy = Mirror(stream, Path(scratch)).build(release)
        except Malformed as damage:
            raise YetoError(
                f"{damage} Launch the run again, which publishes its weights anew from a checkpoint, "
                "or export an earlier --step."
            ) from None
        if source == format:
            copy.folder.replace(destination)
        else:
            requant(copy.folder, destination, scheme=format)
    step = copy.manifest.step
    folded = state.spec.job.release.awq is not None
    return Export(
        format,
        step,
        copy.digest,
        folded,
        state.spec.grid,
        state.trained_steps,
        read_validations(run, [step]),
        gains(run, state.spec, step, [format]),
    )
