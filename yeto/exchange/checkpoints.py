"""A checkpoint's records, and what it lets the store forget. One exists once the journal has it."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from yeto.config.job import Job
from yeto.exchange.entries import Checkpointed
from yeto.exchange.journal import Journal
from yeto.exchange.records import Malformed, Part, Record, require
from yeto.exchange.releases.manifest import Entry
from yeto.exchange.run import Run
from yeto.store.base import Store
from yeto.store.file import FileStore

INDEX = "CHECKPOINT.json"


class CheckpointFile(Entry):
    """A safetensors file."""

    chunks: dict[str, tuple[int, int]]
    """For each tensor, the first of its rows here, and their number."""


class RankFiles(Record):
    files: list[CheckpointFile]


class Index(RankFiles):
    step: int
    updates: int
    """Adam's count."""


class CheckpointPosition(Part):
    """Where the trainer stood as it took a step."""

    step: int
    journal: int
    """No later step is appended before this entry."""
    positions: dict[str, int]


class Rescued(Index):
    """One shard, from a rank that outlived its peer. It can append nothing any more, so its successor does."""

    shards: int
    place: CheckpointPosition


def rescued_key(folder: str, shard: int) -> str:
    return f"{folder}/rescued-{shard:05d}.json"


def checkpoint_store(run: Run, job: Job) -> Store:
    return FileStore(Path(job.checkpoint.store)) if job.checkpoint.store else run.store


def checkpoint_folder(run: Run, key: str = "") -> str:
    return f"{run.folder}/checkpoints/{key}".rstrip("/")


def adopt_rescued(journal: Journal) -> None:
    """Append the newest rescued checkpoint that has every shard, unless its step's metrics were never written."""
    run = journal.run
    state = journal.refresh()
    store = checkpoint_store(run, state.spec.job)
    for key in reversed(store.folders(checkpoint_folder(run))):
        folder = checkpoint_folder(run, key)
        with contextlib.suppress(Malformed):
            first = require(Rescued, store, rescued_key(folder, 0))
            if state.saved_step < first.step <= state.trained_steps:
                shards = [require(Rescued, store, rescued_key(folder, shard)) for shard in range(first.shards)]
                files = [file for shard in shards for file in shard.files]
                commit(journal, store, key, Index(step=first.step, updates=first.updates, files=files), first.place)
                return


def commit(journal: Journal, store: Store, key: str, index: Index, place: CheckpointPosition) -> None:
    store.put(f"{checkpoint_folder(journal.run, key)}/{INDEX}", index.encode())
    state = journal.append(lambda _: Checkpointed(key=key, **dict(place)))
    forget_before(journal.run, state.spec.job, state.checkpoints)


def forget_before(run: Run, job: Job, kept: list[Checkpointed]) -> None:
    """Remove every other checkpoint up to the newest, whole or not, and the samples that no replay can need."""
    store = checkpoint_store(run, job)
    names = {checkpoint.key for checkpoint in kept}
    folders = [name for name in store.folders(checkpoint_folder(run)) if name not in names and name < kept[-1].key]
    with ThreadPoolExecutor(16) as pool:
        objects = itertools.chain.from_iterable(store.objects(checkpoint_folder(run, name)) for name in folders)
        list(pool.map(store.delete, [listed.key for listed in objects]))
        for name in folders:
            store.abort_uploads(checkpoint_folder(run, name))
        if len(kept) >= job.checkpoint.keep:  # until then, the base model is the fallback
            for shard, position in kept[0].positions.items():
                keys = [listed.key for listed in run.store.objects(f"{run.folder}/shards/{shard}")]
                list(pool.map(run.store.delete, [key for key in keys if key < run.sample_key(shard, position)]))
