"""What each agent says of its node, over and over, under one key."""

from pydantic import Field

from yeto.exchange.records import Part, Record, decode
from yeto.exchange.run import Run

INTERVAL_S = 2.0
STALE_AFTER_S = 20.0


class Progress(Part):
    """A worker's own account, which it leaves in a file for its agent."""

    ready: bool = False
    waiting_for: str | None = None
    release: int | None = None
    digest: str | None = None
    """Of the release that it published, or built and serves."""
    groups: int = 0
    """That it has appended to its shard."""
    problem: str | None = None


class Worker(Part):
    incarnation: int
    pids: list[int]
    progress: Progress


class Heartbeat(Record):
    launch: int
    counter: int
    workers: dict[str, Worker] = Field(default_factory=dict)
    """By island."""
    exited: bool = False
    """The last one: the node's workers are gone."""


def read_heartbeat(run: Run, node: str, launch: int) -> tuple[Heartbeat, float] | None:
    """The node's heartbeat for that launch, and its age by the store's clock."""
    key = run.heartbeat_key(node)
    if found := run.store.get_with_age(key):
        heartbeat = decode(Heartbeat, found[0], key)
        if heartbeat.launch == launch:
            return heartbeat, found[1]
    return None
