"""Where groups come from when no sampler writes them."""

from collections.abc import Set
from typing import Protocol


class GroupSource(Protocol):
    shard: str

    def write_missing(self, delivered: Set[int], position: int) -> int: ...
