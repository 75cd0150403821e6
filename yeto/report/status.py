"""How a run stands, from the store alone."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from yeto.exchange.entries import IslandSpec
from yeto.exchange.heartbeats import STALE_AFTER_S, Heartbeat, Worker, read_heartbeat
from yeto.exchange.journal import Journal
from yeto.exchange.metrics import read_metrics
from yeto.exchange.run import Run
from yeto.exchange.state import RunState, shard_name

_RECENT_STEPS = 5
_START_PATIENCE_S = 90

Beats = dict[str, tuple[Heartbeat, float] | None]


@dataclass(frozen=True)
class IslandStatus:
    name: str
    role: str
    state: str
    family: str
    format: str | None
    nodes: list[str]
    release: int | None
    digest: str | None
    restarts: int
    pids: list[int]
    waiting_for: str | None
    unmerged: int
    """Groups in its shards that no step has taken yet."""
    problem: str | None


@dataclass(frozen=True)
class Status:
    run: str
    store: str
    state: str
    step: int
    steps: int
    waiting_for: str | None
    reason: str | None
    """Why it ended, where that needs saying."""
    reward: float | None
    seconds_per_step: float | None
    seconds_left: float | None
    dropped: int
    unmerged: int
    islands: list[IslandStatus]

    @property
    def has_ended(self) -> bool:
        return self.state in ("stopped", "failed", "finished")


def read_status(journal: Journal) -> Status:
    run, state = journal.run, journal.refresh()
    run.store.calibrate_ages()
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda node: read_heartbeat(run, node, state.launch_number), state.spec.nodes)
        beats: Beats = dict(zip(state.spec.nodes, found, strict=True))
        just_launched = None in beats.values() and _age_of_launch(run, state) < _START_PATIENCE_S
        silent = [
            node
            for node, beat in beats.items()
            if (beat[1] > STALE_AFTER_S or beat[0].exited if beat else not just_launched)
        ]
        islands = list(pool.map(lambda island: _island(state, island, beats, silent), state.spec.islands))
    step, steps = state.trained_steps, state.spec.job.steps
    recent = read_metrics(run, range(max(1, step - _RECENT_STEPS + 1), step + 1))
    pace = statistics.median(each["timing_s/step"] or 0 for each in recent) if recent else None
    overall = (
        state.end.state
        if state.end
        else "stalled"
        if silent
        else "running"
        if step or state.entered_steps
        else "starting"
    )
    return Status(
        run=run.name,
        store=run.store.url,
        state=overall,
        step=step,
        steps=steps,
        waiting_for=None if state.end else f"a heartbeat from {', '.join(silent)}" if silent else _waiting_for(islands),
        reason=(state.end.reason or None) if state.end else None,
        reward=recent[-1]["reward/mean"] if recent else None,
        seconds_per_step=pace,
        seconds_left=pace * (steps - step) if pace and overall == "running" else None,
        dropped=state.dropped,
        unmerged=sum(island.unmerged for island in islands),
        islands=islands,
    )


def _age_of_launch(run: Run, state: RunState) -> float:
    found = run.store.get_with_age(run.journal_key(state.launch_number))
    return found[1] if found else 0.0


def _waiting_for(islands: list[IslandStatus]) -> str | None:
    starting = [island.name for island in islands if island.state == "starting" and not island.waiting_for]
    return f"{', '.join(starting)} to start" if starting else islands[0].waiting_for


def _island(state: RunState, island: IslandSpec, beats: Beats, silent: list[str]) -> IslandStatus:
    workers: dict[str, Worker] = {
        node: beat[0].workers[island.name]
        for node in island.cards
        if (beat := beats[node]) and island.name in beat[0].workers
    }
    # Only a trainer's first node gives an account.
    accounts = [worker.progress for worker in workers.values()][: 1 if island.role == "trainer" else None]
    oldest = min(accounts, key=lambda each: each.release or 0, default=None)
    ready = len(workers) == len(island.cards) and all(each.ready for each in accounts)
    is_silent = any(node in silent for node in island.cards)
    read = {
        node: state.positions.get(shard_name(island.sampler_name(node), worker.incarnation), 0)
        for node, worker in workers.items()
    }
    return IslandStatus(
        name=island.name,
        role=island.role,
        state=state.end.state if state.end else "stalled" if is_silent else "running" if ready else "starting",
        family=island.family,
        format=island.format,
        nodes=list(island.cards),
        release=oldest.release if oldest else None,
        digest=oldest.digest if oldest else None,
        restarts=max(0, state.starts.get(island.name, 0) - 1),
        pids=[pid for node, worker in workers.items() if node not in silent for pid in worker.pids],
        waiting_for=oldest.waiting_for if oldest and not state.end and not is_silent else None,
        unmerged=sum(max(0, worker.progress.groups - read[node]) for node, worker in workers.items()),
        problem=next((each.problem for each in accounts if each.problem), None),
    )
