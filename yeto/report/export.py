"""A run's release as a checkpoint folder: the very files that its samplers served."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from yeto.errors import BadInput
from yeto.exchange.journal import Journal
from yeto.exchange.records import Malformed
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.mirror import Mirror


@dataclass(frozen=True)
class Export:
    format: str
    step: int
    digest: str
    awq_folded: bool


def _release_of(stream: Stream, newest: str, step: int) -> str:
    release: str | None = newest
    try:
        while release and (manifest := stream.manifest(release)).step >= step:
            if manifest.step == step:
                return release
            release = manifest.previous
    except Malformed:
        pass  # pruned from here back
    raise BadInput(
        f"The store has no release of step {step}: it is pruned, or yet to come. Leave out --step for the newest."
    )


def export_release(journal: Journal, destination: Path, format: str | None, step: int | None) -> Export:
    run, state = journal.run, journal.refresh()
    format = (format or state.spec.formats[-1]).lower()
    if format not in state.releases:
        raise BadInput(
            f"The run {run.name} has no {format} release; it has {', '.join(state.releases) or 'none yet'}. "
            "The job key `release.also` adds a format."
        )
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInput(f"{destination}: is not empty. Name a new or empty folder.")
    stream, newest = Stream(run.store, run.stream(format)), state.releases[format].key
    release = newest if step is None else _release_of(stream, newest, step)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".yeto-export-", dir=destination.parent) as scratch:
        copy = Mirror(stream, Path(scratch)).build(release)
        copy.folder.replace(destination)
    return Export(format, copy.manifest.step, copy.digest, state.spec.job.release.awq is not None)
