"""An all-to-all that has a gradient."""

from typing import Any

import torch
import torch.distributed as dist

Sizes = list[int] | None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: Any, send_sizes: Sizes, receive_sizes: Sizes) -> torch.Tensor:
        ctx.reverse = (group, receive_sizes, send_sizes)
        received = rows.new_empty(len(rows) if receive_sizes is None else sum(receive_sizes), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive_sizes, send_sizes, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return all_to_all(gradients[0], *ctx.reverse), None, None, None


def all_to_all(rows: torch.Tensor, group: Any, send_sizes: Sizes = None, receive_sizes: Sizes = None) -> torch.Tensor:
    """Part i of the first dimension goes to rank i. Without sizes, the parts are equal."""
    received: torch.Tensor = _AllToAll.apply(rows, group, send_sizes, receive_sizes)  # type: ignore[no-untyped-call]
    return received
