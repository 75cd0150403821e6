"""A sampler's word that users' code holds up a group, which the trainer then does not let grow too old.

An answer that hangs its reward takes the longest to score. Dropping its group for its age would spare it its score.
"""

from yeto.exchange.records import Record, read_if_whole
from yeto.exchange.run import Run


class HeldGroups(Record):
    oldest_release: int | None
    """Of the groups that wait for a reward or an environment. None if there is none."""
    position: int
    """The shard's length. The groups that were held before lie below it."""


def _key(run: Run, shard: str) -> str:
    return f"{run.folder}/held-groups/{shard}"


def write_held_groups(run: Run, shard: str, held: HeldGroups) -> None:
    run.store.put_transient(_key(run, shard), held.encode())


def read_held_groups(run: Run, shard: str) -> HeldGroups | None:
    return read_if_whole(HeldGroups, run.store, _key(run, shard))
