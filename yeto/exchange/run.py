"""A run's place in the store."""

from dataclasses import dataclass, field

from yeto.config.nodes import slug
from yeto.errors import BadInput, some
from yeto.exchange.records import Record, read_if_whole
from yeto.store.base import Store
from yeto.store.factory import COMMAND_PATIENCE
from yeto.store.retries import Patience

RUNS = "runs"
_LATEST = "latest-run.json"
STREAMS = {
    "bf16": "policy-releases",
    "fp8": "policy-releases-fp8",
    "w8a8": "policy-releases-w8a8",
    "w4a8": "policy-releases-w4a8",
}


class _LatestRun(Record):
    name: str


@dataclass(frozen=True)
class Run:
    """Numbers in keys have a fixed width, since some servers page wrongly over names of different lengths."""

    store: Store
    name: str
    patience: Patience = field(default=Patience(COMMAND_PATIENCE), compare=False)
    """That of its store, which a mount for its checkpoints gets too."""

    @property
    def folder(self) -> str:
        return f"{RUNS}/{slug(self.name)}"

    def journal_key(self, number: int) -> str:
        return f"{self.folder}/journal/{number:010d}"

    def heartbeat_key(self, node: str) -> str:
        return f"{self.folder}/heartbeats/{slug(node)}"

    def sample_key(self, shard: str, position: int) -> str:
        return f"{self.folder}/shards/{shard}/{position:010d}"

    def scores_key(self, shard: str, position: int) -> str:
        return f"{self.folder}/teacher-scores/{shard}/{position:010d}"

    def metrics_key(self, step: int) -> str:
        return f"{self.folder}/metrics/{step:010d}"

    def profile_key(self, step: int) -> str:
        return f"{self.folder}/profiles/{step:010d}.json.gz"

    def stream(self, format: str) -> str:
        return f"{self.folder}/{STREAMS[format]}"

    def mark_latest(self) -> None:
        self.store.put(_LATEST, _LatestRun(name=self.name).encode())


def find_run(store: Store, name: str | None) -> Run:
    """The named run, or the one launched last."""
    if name is None:
        name = _latest_name(store)
    if name is not None and _has_journal(Run(store, name)):
        return Run(store, name)
    known = store.folders(RUNS)
    fix = f"It has {some(reversed(known))}." if known else "Check the store, or start one with `yeto rl launch`."
    raise BadInput(f"The store {store.url} has no run{f' named {name!r}' if name else 's'}. {fix}")


def _latest_name(store: Store) -> str | None:
    latest = read_if_whole(_LatestRun, store, _LATEST)
    if latest:
        return latest.name
    first_entries = {name: store.get_with_age(Run(store, name).journal_key(0)) for name in store.folders(RUNS)}
    ages = {name: entry[1] for name, entry in first_entries.items() if entry}
    return min(ages, key=ages.__getitem__, default=None)


def _has_journal(run: Run) -> bool:
    return run.store.size(run.journal_key(0)) is not None or bool(run.store.objects(f"{run.folder}/journal"))
