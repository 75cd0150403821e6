"""What a launch tells one node. It lies in the node's own folder for the run, and never in the store."""

import contextlib
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from yeto.atomic import replacing
from yeto.config.engine import EngineKind
from yeto.config.store_address import StoreAddress
from yeto.exchange.journal.journal import FencedJournal
from yeto.exchange.nodes.heartbeats import Progress
from yeto.exchange.records import Part, Record, decode
from yeto.exchange.run import Run
from yeto.hardware.catalog import Family
from yeto.store.factory import WORKER_PATIENCE, open_store
from yeto.store.retries import Patience, Waiting

FOLDER_VARIABLE = "YETO_RUN_FOLDER"
"""Names the folder that holds the assignment. It also marks the run's processes."""
ISLAND_VARIABLE = "YETO_ISLAND"
INCARNATION_VARIABLE = "YETO_INCARNATION"
FILE = "assignment.json"
STANDBY_PREFIX = "standby-"
"""Begins INCARNATION_VARIABLE in a trainer that waits to be needed. Its number then comes in PROMOTION_FILE."""
PROMOTION_FILE = "promoted"
TROUBLE_FILE = "store-trouble"
"""A worker rewrites it with the cause, for as long as it waits for the store."""
_AGENTS_LEAD_S = 60
"""A worker waits that much longer than faults.hold_s, so that its agent is the one to end an outage's wait."""
PORTS_PER_REPLICA = 100
Reload = Literal["in-place", "restart", "auto"]


class Command(Part):
    """Arguments such as `{python}` stand for what is only known when it starts."""

    argv: list[str]
    env: dict[str, str]

    def filled(self, **values: object) -> list[str]:
        known = {f"{{{name}}}": str(value) for name, value in {"python": sys.executable, **values}.items()}
        return [known.get(argument, argument) for argument in self.argv]


class EnginePlan(Command):
    kind: EngineKind = "builtin"
    first_port: int | None = None
    """Of the range that is this replica's own. The built-in engine needs none."""


class EngineAbilities(Part):
    """What a sampler's engines were started to do."""

    reports_routes: bool = False
    continues_images: bool = False
    """Whether they go on from token ids beside an image."""
    takes_seeds: bool = True
    """False where a seed for each request would be slow. Each start of an engine then has its own."""
    maps_files: bool = False
    """Whether they may still read the model's files while they run."""
    sleeps: bool = False
    """Whether they can leave their cards to the trainer, and take them back."""


class WorkerPlan(Command):
    island: str
    engines: list[EnginePlan] = Field(default_factory=list)
    """A sampler's replicas."""
    reload: Reload = "in-place"
    context: int = 0
    """The tokens that they take in one sequence."""
    abilities: EngineAbilities = Field(default_factory=EngineAbilities)
    packages: str | None = None
    """A folder that this worker alone imports from, before the node's own."""


def with_packages(folder: str | None, variables: Mapping[str, str]) -> dict[str, str]:
    if not folder:
        return dict(variables)
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, [folder, variables.get("PYTHONPATH")]))}


class CardWatch(Part):
    family: Family
    cards: list[int]
    links: bool
    """Whether the cards' own ports carry the run's traffic."""
    health: bool = True
    in_container: bool = False


class Assignment(Record):
    run: str
    launch: int
    node: str
    store: StoreAddress
    workers: list[WorkerPlan]
    functions: dict[str, str]
    """Where this node has each of the job's rewards and tools."""
    cards: CardWatch | None = None
    folders: dict[str, str]
    """Where this node has the job's `model`, `template` and `awq`."""
    hold_s: float = WORKER_PATIENCE
    """The job's, since it is needed before the store has been read."""

    @classmethod
    def load(cls) -> "Assignment":
        path = run_folder() / FILE
        return decode(cls, path.read_bytes(), str(path))

    def open_run(self, patience: float = WORKER_PATIENCE, waiting: Waiting | None = None) -> Run:
        return Run(open_store(self.store, patience, waiting), self.run, Patience(patience, waiting))


def run_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def island_folder(incarnation: int) -> Path:
    return run_folder() / f"incarnation-{incarnation}"


def nearby_packs() -> Path:
    """Where a trainer leaves its packs for the sampler that shares its cards."""
    return run_folder() / "packs"


def last_tick(incarnation: int) -> int | None:
    """A number that changes whenever a worker progresses. Only its changes count, so a clock may jump."""
    try:
        return (island_folder(incarnation) / "tick").stat().st_mtime_ns
    except OSError:
        return None


class ProgressFile:
    def __init__(self, incarnation: int) -> None:
        self.path = island_folder(incarnation) / "progress.json"
        self._current = Progress()
        self._is_written = True
        self._lock = threading.Lock()

    def update(self, **changes: Any) -> None:
        with self._lock:
            changed = self._current.model_copy(update=changes)
            if changed != self._current:
                self._current = changed
                self._is_written = False
            if not self._is_written:
                with contextlib.suppress(OSError):  # a disk that is full for a moment ends no worker
                    with replacing(self.path) as scratch:
                        scratch.write_text(changed.model_dump_json())
                    self._is_written = True

    def read(self) -> Progress:
        return Progress.model_validate_json(self.path.read_bytes()) if self.path.exists() else Progress()


@dataclass(frozen=True)
class WorkerContext:
    assignment: Assignment
    plan: WorkerPlan
    journal: FencedJournal
    progress: ProgressFile

    def report_progress(self) -> None:
        with contextlib.suppress(OSError):
            (island_folder(self.journal.incarnation) / "tick").touch()

    @classmethod
    def load(cls) -> "WorkerContext":
        assignment = Assignment.load()
        island = os.environ[ISLAND_VARIABLE]
        incarnation = int(os.environ[INCARNATION_VARIABLE])

        def note_trouble(cause: str) -> None:
            with contextlib.suppress(OSError):
                (island_folder(incarnation) / TROUBLE_FILE).write_text(cause, encoding="utf-8")

        run = assignment.open_run(assignment.hold_s + _AGENTS_LEAD_S, note_trouble)
        journal = FencedJournal(run, island, incarnation)
        journal.require_entry(incarnation)
        plan = next(worker for worker in assignment.workers if worker.island == island)
        return cls(assignment, plan, journal, ProgressFile(incarnation))
