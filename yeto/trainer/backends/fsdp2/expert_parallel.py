"""Expert parallelism: each rank of a group holds some of a layer's experts, and the tokens travel to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from yeto.modeling.moe.experts import expert_modules
from yeto.modeling.moe.permutation import Permutation
from yeto.modeling.recompute import remembered
from yeto.trainer.backends.exchange import all_to_all
from yeto.trainer.ranks import Ranks


class _Traffic(NamedTuple):
    send_sizes: list[int]
    receive_sizes: list[int]
    arriving: torch.Tensor
    """[ranks, own experts]: the rows that each rank has for each expert here."""


class ExpertDispatch:
    """Every rank must enter every exchange, even with no rows."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.ranks: int = group.size()

    def read_sizes(self, sizes: torch.Tensor, rows: int) -> list[list[int]]:
        """The layer's one wait for the card. `rows` is their sum for this rank, which a rehearsal spreads evenly."""
        return sizes.tolist()

    def _traffic(self, counts: torch.Tensor, rows: int) -> _Traffic:
        leaving = counts.view(self.ranks, -1)
        arriving = all_to_all(leaving, self._group)
        send_sizes, receive_sizes = self.read_sizes(torch.stack([leaving, arriving]).sum(2), rows)
        return _Traffic(send_sizes, receive_sizes, arriving)

    def __call__(
        self, apply: Callable[..., torch.Tensor], rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        """`apply` on the ranks that hold the experts. `counts` has an entry for every expert of the layer."""
        send_sizes, receive_sizes, arriving = remembered(lambda: self._traffic(counts, len(rows)))
        rows = all_to_all(rows, self._group, send_sizes, receive_sizes)
        weights = all_to_all(weights, self._group, send_sizes, receive_sizes)

        # They arrive sorted by sender, and the grouped product needs them sorted by expert.
        senders, own_experts = arriving.shape
        expert_numbers = torch.arange(own_experts, device=rows.device).repeat(senders)
        permutation = Permutation(expert_numbers.repeat_interleave(arriving.flatten(), output_size=len(rows))[:, None])
        rows = permutation.sort(rows)
        rows = apply(rows, permutation.sort_weights(weights), arriving.sum(0))
        rows = permutation.sum_by_token(rows)
        return all_to_all(rows, self._group, receive_sizes, send_sizes)


def divide_experts(model: Any, ranks: Ranks) -> None:
    """Cut the stacked experts, which have no values yet, down to this rank's share."""
    for experts in expert_modules(model):
        experts.dispatch = ExpertDispatch(ranks.expert_group)
        for name, fused in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(fused[: len(fused) // ranks.experts], fused.requires_grad))
