"""Sequence parallelism: each rank of a group has a slice of the row, and in attention a share of the heads instead."""

import math
from typing import Any

import torch
import torch.distributed as dist

from yeto.modeling.attention.packed import PackedRow
from yeto.trainer.backends.exchange import all_to_all


class SlicedRow:
    """A `Row` for one rank of the group. `row` must be as long as a multiple of the group's size."""

    def __init__(self, row: PackedRow, group: Any) -> None:
        self._row = row
        self._group = group
        self._size = dist.get_world_size(group)
        self._rank = dist.get_rank(group)
        self.layout = row.layout
        self.kernels = row.kernels
        self.own = self._own_part(row.layout.length)

    def _own_part(self, count: int) -> slice:
        share = count // self._size
        return slice(self._rank * share, (self._rank + 1) * share)

    def own_heads(self, heads: int) -> slice:
        return self._own_part(heads)

    def split_by_heads(self, values: torch.Tensor) -> torch.Tensor:
        by_rank = values.unflatten(1, (self._size, -1)).transpose(0, 1)
        return all_to_all(by_rank, self._group).flatten(0, 1)

    def split_by_tokens(self, values: torch.Tensor) -> torch.Tensor:
        by_rank = values.unflatten(0, (self._size, -1))
        return all_to_all(by_rank, self._group).transpose(0, 1).flatten(1, 2)

    def all_tokens(self, values: torch.Tensor) -> torch.Tensor:
        return all_to_all(values.expand(self._size, *values.shape), self._group).flatten(0, 1)

    def _with_all_tokens(self, states: torch.Tensor) -> torch.Tensor:
        """From [1, heads, own tokens, size] to [1, own heads, all tokens, size]."""
        by_token = states.squeeze(0).transpose(0, 1)
        copies = self._size // math.gcd(self._size, by_token.shape[1])
        if copies > 1:  # too few shared heads to go round
            by_token = by_token.repeat_interleave(copies, dim=1)
        return self.split_by_heads(by_token).transpose(0, 1)[None]

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        query, key, value = map(self._with_all_tokens, (query, key, value))
        output = self._row(layer, query, key, value, scale, window)
        return self.split_by_tokens(output.squeeze(0).transpose(0, 1)).transpose(0, 1)[None]

    def joined(self, values: torch.Tensor, mine: torch.Tensor) -> torch.Tensor:
        """Every rank's columns of `values` in their places. Only this rank's carry a gradient."""
        spread = values.new_zeros(len(values), len(mine)).masked_scatter(mine, values)
        total = spread.detach().clone()
        dist.all_reduce(total, group=self._group)
        return total + (spread - spread.detach())
