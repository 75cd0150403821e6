"""A checkpoint's records, and what it lets the store forget. One exists once the journal has it."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from yeto.config.job import Job
from yeto.exchange.entries import Checkpointed
from yeto.exchange.records import Part, Record
from yeto.exchange.releases.manifest import Entry
from yeto.exchange.run import Run
from yeto.store.base import Store
from yeto.store.file import FileStore

INDEX = "CHECKPOINT.json"


class Piece(Entry):
    """A safetensors file."""

    chunks: dict[str, tuple[int, int]]
    """For each tensor, the first of its rows here, and their number."""


class RankFiles(Record):
    files: list[Piece]


class Index(RankFiles):
    step: int
    updates: int
    """Adam's count."""


class Place(Part):
    """Where the trainer stood as it took a step."""

    journal: int
    """No later step is entered before this entry."""
    positions: dict[str, int]


def checkpoint_store(run: Run, job: Job) -> Store:
    return FileStore(Path(job.checkpoint.store)) if job.checkpoint.store else run.store


def checkpoint_folder(run: Run, key: str = "") -> str:
    return f"{run.folder}/checkpoints/{key}".rstrip("/")


def forget_before(run: Run, job: Job, kept: list[Checkpointed]) -> None:
    """Remove every other checkpoint up to the newest, whole or not, and the samples that no replay can need."""
    store, names = checkpoint_store(run, job), {each.key for each in kept}
    folders = [name for name in store.folders(checkpoint_folder(run)) if name not in names and name < kept[-1].key]
    with ThreadPoolExecutor(16) as pool:
        objects = itertools.chain.from_iterable(store.objects(checkpoint_folder(run, name)) for name in folders)
        list(pool.map(store.delete, [each.key for each in objects]))
        for name in folders:
            store.abort_uploads(checkpoint_folder(run, name))
        if len(kept) >= job.checkpoint.keep:  # until then, the base model is the fallback
            for shard, position in kept[0].positions.items():
                keys = [each.key for each in run.store.objects(f"{run.folder}/shards/{shard}")]
                list(pool.map(run.store.delete, [key for key in keys if key < run.sample_key(shard, position)]))
