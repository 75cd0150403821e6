"""A run's weights as a checkpoint folder. In a format that the run published, the very files that were served."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.errors import BadInput, YetoError, some, suggestion
from yeto.exchange.journal import Journal
from yeto.exchange.records import Malformed
from yeto.exchange.releases.checking import published_manifest
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.mirror import Mirror
from yeto.exchange.run import STREAMS
from yeto.exchange.validations import read_validations
from yeto.quant.convert import requant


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


def export_release(journal: Journal, destination: Path, format: Any, step: int | None) -> Export:
    run = journal.run
    state = journal.look_for_gaps()
    if format not in STREAMS:
        raise BadInput(f"There is no format {format!r}. {suggestion(format, STREAMS)}")
    source = format if format in state.releases else "bf16"
    if source not in state.releases:
        raise BadInput(
            f"The run {run.name} has no {format} weights yet, only {some(state.releases) or 'its base model'}. BF16 is "
            "kept at each checkpoint, at a stop and at the end. Wait for one, or give --format."
        )
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination}: is not empty. Name a new or empty folder.")
    stream = Stream(run.store, run.stream(source))
    release = state.releases[source].key
    if step is not None:
        kept = _kept(stream, release)
        if step not in kept:
            raise BadInput(
                f"The store has no release of step {step} in {source}, only of {some(kept, 8)}. Name one of those."
            )
        release = kept[step]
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
        format, step, copy.digest, folded, state.spec.grid, state.trained_steps, read_validations(run, [step])
    )
