"""Sequence parallelism: each rank of a group has a slice of the row, and in attention a share of the heads instead."""

from typing import Any

import torch
import torch.distributed as dist

from yeto.modeling.attention import PackedRow


class _Exchange(torch.autograd.Function):
    """Part i of the first dimension goes to rank i, and so does its gradient."""

    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        received = torch.empty(parts.shape, dtype=parts.dtype, device=parts.device)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _exchange(gradients[0], ctx.group), None


def _exchange(parts: torch.Tensor, group: Any) -> torch.Tensor:
    received: torch.Tensor = _Exchange.apply(parts, group)  # type: ignore[no-untyped-call]
    return received


class SlicedRow:
    """`row` must be as long as a multiple of the group's size."""

    def __init__(self, row: PackedRow, group: Any) -> None:
        self._row = row
        self._group = group
        self._size = dist.get_world_size(group)
        length = row.positions.shape[1] // self._size
        self.own = slice(dist.get_rank(group) * length, (dist.get_rank(group) + 1) * length)

    def _all_tokens(self, states: torch.Tensor, heads: int) -> torch.Tensor:
        if states.shape[1] % self._size:  # too few shared heads to go round
            states = states.repeat_interleave(heads // states.shape[1], dim=1)
        received = _exchange(states[0].unflatten(0, (self._size, -1)), self._group)
        return received.transpose(0, 1).flatten(1, 2)[None]

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        heads = query.shape[1]
        query, key, value = (self._all_tokens(states, heads) for states in (query, key, value))
        output = self._row(layer, query, key, value, scale, window)[0].unflatten(1, (self._size, -1)).transpose(0, 1)
        return _exchange(output, self._group).flatten(0, 1)[None]

    def joined(self, values: torch.Tensor, mine: torch.Tensor) -> torch.Tensor:
        """Every rank's columns of `values` in their places. Only this rank's carry a gradient."""
        spread = values.new_zeros(len(values), len(mine)).masked_scatter(mine, values)
        total = spread.detach().clone()
        dist.all_reduce(total, group=self._group)
        return total + (spread - spread.detach())
