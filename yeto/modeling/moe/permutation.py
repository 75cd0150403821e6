"""Sorting rows by their experts, and bringing the experts' results back to their tokens.

Each way is a gather, and each is the other's gradient. Indexing's own gradient would add rows atomically, in BF16 and
in no fixed order.
"""

import importlib
from typing import Any

import torch

from yeto.modeling.kept_tensors import note_recipe
from yeto.modeling.kernels.stretches import Fuser, Stretch, Tensors


def _sum_rows(rows: torch.Tensor, places: torch.Tensor) -> Tensors:
    """From [rows, hidden] and each token's rows [tokens, copies] to [tokens, hidden]."""
    if torch.compiler.is_compiling():  # term by term, the kernel runs along the rows and needs no reduction
        terms = [rows[column].float() for column in places.unbind(1)]
        return (sum(terms[1:], terms[0]).to(rows.dtype),)
    return (rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1),)


def _sum_rows_on_ascend(rows: torch.Tensor, places: torch.Tensor) -> Tensors:
    unpermute = importlib.import_module("torch_npu").npu_moe_token_unpermute
    return (unpermute(rows, places.flatten().int(), probs=rows.new_ones(places.shape)),)


_SUM_ROWS = Stretch("experts' sum", _sum_rows, ascend=_sum_rows_on_ascend)


class Permutation:
    def __init__(self, chosen: torch.Tensor, fuser: Fuser | None = None) -> None:
        """`chosen` is [tokens, experts a token]. A token has a row for each of its experts."""
        copies = chosen.shape[1]
        self._order = chosen.flatten().float().argsort(stable=True)  # Ascend sorts integers on its slow cores
        numbers = torch.arange(len(self._order), device=chosen.device)
        self._tokens = self._order // copies if copies > 1 else self._order
        self._places = torch.empty_like(self._order).scatter_(0, self._order, numbers).view(chosen.shape)
        self._fuser = fuser

    def sort(self, by_token: torch.Tensor) -> torch.Tensor:
        """From [tokens, ...] to the rows, in the order of their experts."""
        rows = _gather(by_token, self._spread, self._collect)
        note_recipe([rows], lambda by_token: [self._spread(by_token)], by_token)
        return rows

    def sort_weights(self, weights: torch.Tensor) -> torch.Tensor:
        """From [tokens, experts a token] to [rows, 1]."""
        return reordered(weights.reshape(-1, 1), self._order, self._places.flatten())

    def sum_by_token(self, rows: torch.Tensor) -> torch.Tensor:
        return _gather(rows, self._collect, self._spread)

    def _spread(self, by_token: torch.Tensor) -> torch.Tensor:
        return by_token.index_select(0, self._tokens)

    def _collect(self, rows: torch.Tensor) -> torch.Tensor:
        if self._places.shape[1] == 1:
            return rows.index_select(0, self._places.flatten())
        return (self._fuser.run(_SUM_ROWS, rows, self._places) if self._fuser else _sum_rows(rows, self._places))[0]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, gather: Any, transposed: Any) -> torch.Tensor:
        ctx.transposed = transposed
        gathered: torch.Tensor = gather(values)
        return gathered

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.transposed(gradients[0]), None, None


def _gather(values: torch.Tensor, gather: Any, transposed: Any) -> torch.Tensor:
    gathered: torch.Tensor = _Gather.apply(values, gather, transposed)  # type: ignore[no-untyped-call]
    return gathered


def reordered(rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    return _gather(rows, lambda values: values.index_select(0, order), lambda values: values.index_select(0, inverse))
