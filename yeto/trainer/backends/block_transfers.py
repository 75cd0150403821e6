"""Which rank publishes each block of a release, and how the block's rows reach it.

A block goes to a rank that already holds some of it. So only what straddles two ranks' rows ever travels.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from yeto.trainer.backends.shards import Shard
from yeto.trainer.ranks import Ranks


class Transfers:
    """For one form of one parameter: its values, its codes or its scales. Spans count that form's elements."""

    def __init__(self, ranks: Ranks, shard: Shard, *, of_scales: bool) -> None:
        self._ranks = ranks
        row_count, *row_shape = shard.full_shape
        width = 1 if of_scales else math.prod(row_shape)
        held = [(ranks.rows_of(rank, row_count, of_experts=shard.of_experts), rank) for rank in range(ranks.shards)]
        in_order = sorted((rows.start * width, rows.stop * width, rank) for rows, rank in held if rows)
        self._held = [(range(start, stop), rank) for start, stop, rank in in_order]
        self._own_start = shard.rows.start * width
        self._planned: set[tuple[range, int]] = set()
        self._sends: dict[int, list[range]] = defaultdict(list)
        self._receives: dict[int, list[range]] = defaultdict(list)
        self._own_spans: dict[range, list[tuple[range, int]]] = {}
        self._has_traffic = False

    def _parts(self, span: range) -> list[tuple[range, int]]:
        """The span, cut by the ranks of one copy that hold it."""
        first = bisect.bisect_right(self._held, span.start, key=lambda held: held[0].stop)
        last = bisect.bisect_left(self._held, span.stop, key=lambda held: held[0].start)
        return [
            (range(max(span.start, held.start), min(span.stop, held.stop)), rank)
            for held, rank in self._held[first:last]
        ]

    def assign(self, span: range, loads: Sequence[int]) -> int:
        """Choose the rank that gets `span`: of those that hold some of it in any copy, the least loaded."""
        ranks = self._ranks
        parts = self._parts(span)
        first_rank = ranks.stage * ranks.stage_size
        candidates = [first_rank + copy * ranks.shards + holder for copy in range(ranks.copies) for _, holder in parts]
        owner = min(candidates, key=loads.__getitem__)
        if owner // ranks.shards == ranks.rank // ranks.shards and (span, owner) not in self._planned:
            self._planned.add((span, owner))
            self._plan(span, parts, owner % ranks.shards)
        return owner

    def _plan(self, span: range, parts: list[tuple[range, int]], owner: int) -> None:
        here = self._ranks.rank % self._ranks.shards
        if owner == here:
            self._own_spans[span] = parts
        for part, holder in parts:
            if holder == owner:
                continue
            self._has_traffic = True
            if holder == here:
                self._sends[owner].append(part)
            if owner == here:
                self._receives[holder].append(part)

    def _own_part(self, own: torch.Tensor, part: range) -> torch.Tensor:
        return own[part.start - self._own_start : part.stop - self._own_start]

    def _exchange(self, own: torch.Tensor) -> dict[range, torch.Tensor]:
        """As bytes, since not every backend takes every dtype."""
        peers = range(self._ranks.shards)
        width = own.element_size()
        leaving = torch.cat([own[:0], *(self._own_part(own, part) for peer in peers for part in self._sends[peer])])
        parts = [part for peer in peers for part in self._receives[peer]]
        arriving = own.new_empty(sum(map(len, parts)))
        dist.all_to_all_single(
            arriving.view(torch.int8),
            leaving.view(torch.int8),
            [width * sum(map(len, self._receives[peer])) for peer in peers],
            [width * sum(map(len, self._sends[peer])) for peer in peers],
            group=self._ranks.shard_group,
        )
        return dict(zip(parts, arriving.split([len(part) for part in parts]), strict=False))

    def deliver(self, own_rows: torch.Tensor) -> dict[range, torch.Tensor]:
        """The spans that were assigned to this rank. Every rank must call this."""
        own = own_rows.reshape(-1)
        arrived = self._exchange(own) if self._has_traffic else {}
        spans = {}
        for span, parts in self._own_spans.items():
            pieces = [arrived[part] if part in arrived else self._own_part(own, part) for part, _ in parts]
            spans[span] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return spans
