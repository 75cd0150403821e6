"""What each agent says of its node, over and over, under one key."""

import itertools
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from pydantic import Field

from yeto.exchange.journal.state import RunState
from yeto.exchange.records import Malformed, Part, Record, decode
from yeto.exchange.run import Run

INTERVAL_S = 2.0
STALE_AFTER_S = 20.0
ROLL_NODES = 32
ROLL_INTERVAL_S = 4.0


class ReplicaPace(Part):
    """How one replica decoded, by its engine's own counters, in each of the last periods in which it was busy."""

    token_s: list[float] = Field(default_factory=list)
    """The seconds that a running sequence took for a token, oldest first."""
    load: list[float] = Field(default_factory=list)
    """The mean number of running sequences, in the same periods."""


class Speculation(Part):
    """How a node's replicas fared with drafted tokens, over their last busy periods."""

    acceptance: float
    """The share of the drafted tokens that were accepted."""
    tokens_per_pass: float
    """The tokens that one pass of the model gave a sequence. Without speculation that is 1."""
    cost_per_pass: float
    """An estimate of what such a pass costs at the replicas' load, where one without drafts costs 1."""

    @property
    def speedup(self) -> float:
        """Under 1, speculation costs more than it gains."""
        return self.tokens_per_pass / self.cost_per_pass


class Progress(Part):
    """A worker's own account, which it leaves in a file for its agent."""

    ready: bool = False
    waiting_for: str | None = None
    release: int | None = None
    digest: str | None = None
    """Of the release that it published, or built and serves."""
    groups: int = 0
    """That it has appended to its shard."""
    engine_restarts: int = 0
    swap_share: float | None = None
    idle_share: float | None = None
    groups_per_s: float | None = None
    probe_gap: float | None = None
    problem: str | None = None
    release_s: float | None = None
    pauses_s: list[float] = Field(default_factory=list)
    reload: str | None = None
    proof_failure: str | None = None
    replicas: list[ReplicaPace] = Field(default_factory=list)
    """In the order of the node's cards."""
    speculation: Speculation | None = None


class Worker(Part):
    incarnation: int
    pids: list[int]
    progress: Progress


class Outage(Part):
    """The last time in which a node could not use the store, and so could not say why."""

    cause: str
    seconds: float
    is_over: bool


class Heartbeat(Record):
    launch: int
    counter: int
    workers: dict[str, Worker] = Field(default_factory=dict)
    """By island."""
    exited: bool = False
    """The last one: the node's workers are gone."""
    outage: Outage | None = None


Beats = dict[str, tuple[Heartbeat, float] | None]


def read_heartbeat(run: Run, node: str, launch: int) -> tuple[Heartbeat, float] | None:
    """The node's heartbeat for that launch, and its age by the store's clock."""
    key = run.heartbeat_key(node)
    stored = run.store.get_with_age(key)
    if not stored:
        return None
    data, age = stored
    try:
        heartbeat = decode(Heartbeat, data, key)
    except Malformed:  # a live agent writes the next within seconds
        return None
    return (heartbeat, age) if heartbeat.launch == launch else None


def read_heartbeats(run: Run, state: RunState) -> Beats:
    run.store.calibrate_ages()
    with ThreadPoolExecutor(32) as pool:
        beats = pool.map(lambda node: read_heartbeat(run, node, state.agents[node]), state.agents)
        return dict(zip(state.agents, beats, strict=True))


class _Roll(Record):
    """Every node's heartbeat under one key, so that `status` of a large pool is one request and not hundreds."""

    launch: int
    beats: Beats


def write_roll(run: Run, state: RunState) -> None:
    roll = _Roll(launch=state.launch_number, beats=read_heartbeats(run, state))
    run.store.put_transient(f"{run.folder}/roll.json", roll.encode())


def _read_fresh_roll(run: Run, state: RunState) -> Beats | None:
    run.store.calibrate_ages()
    key = f"{run.folder}/roll.json"
    stored = run.store.get_with_age(key)
    if not stored or stored[1] >= 2 * ROLL_INTERVAL_S:
        return None
    data, roll_age = stored
    try:
        roll = decode(_Roll, data, key)
    except Malformed:
        return None
    if roll.launch != state.launch_number:
        return None
    return {node: (beat[0], beat[1] + roll_age) if beat else None for node, beat in roll.beats.items()}


def recent_heartbeats(run: Run, state: RunState) -> Beats:
    """Every node's heartbeat, from the roll if there is a fresh one."""
    has_roll = len(state.agents) > ROLL_NODES and not state.end
    from_roll = _read_fresh_roll(run, state) if has_roll else None
    return from_roll or read_heartbeats(run, state)


def _is_live(beat: tuple[Heartbeat, float]) -> bool:
    heartbeat, age = beat
    return not heartbeat.exited and age < STALE_AFTER_S


def live_nodes(run: Run, state: RunState) -> set[str]:
    """A job may give a node up as lost before its heartbeat is stale."""
    beats = read_heartbeats(run, state)
    lost = {node for node, exclusion in state.excluded.items() if exclusion.why == "lost"}
    return {node for node, beat in beats.items() if beat and _is_live(beat)} - lost


def beating_nodes(run: Run, state: RunState, nodes: Collection[str]) -> list[str]:
    """Those that are heard once more. A node that has just been killed still has a recent heartbeat."""

    def read(node: str) -> tuple[Heartbeat, float] | None:
        return read_heartbeat(run, node, state.agents[node])

    def beats_again(node: str, first: tuple[Heartbeat, float] | None) -> bool:
        deadline = time.monotonic() + STALE_AFTER_S
        while first and time.monotonic() < deadline:
            beat = read(node)
            if not beat or not _is_live(beat):
                return False
            if beat[0].counter != first[0].counter:
                return True
            time.sleep(run.store.poll_seconds)
        return False

    with ThreadPoolExecutor(32) as pool:
        firsts = list(pool.map(read, nodes))  # all before any wait, so that hundreds of nodes share one interval
        return list(itertools.compress(nodes, pool.map(beats_again, nodes, firsts)))


def cost_so_far(run: Run, state: RunState, beats: Beats) -> float:
    """Each launch's price, until the next launch or its last sign of life, by the store's clock."""
    price = sum(island.price_per_hour for island in state.spec.islands)
    launch = run.store.get_with_age(run.journal_key(state.launch_number)) if price else None
    seconds = launch[1] - min((beat[1] for beat in beats.values() if beat), default=launch[1]) if launch else 0
    return state.spec.earlier_cost + price * max(0.0, seconds) / 3600
