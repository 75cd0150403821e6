"""Metrics that are added up over micro-batches and ranks. Every rank must add to the same names."""

import math

import torch

from yeto.exchange.metrics import Metrics
from yeto.trainer.ranks import Ranks


class MetricReducer:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._pairs: dict[str, torch.Tensor] = {}
        self._sums: set[str] = set()

    def _add(self, name: str, total: torch.Tensor, weight: torch.Tensor) -> None:
        pair = torch.stack([total.detach(), weight]).to(self._ranks.device.place)
        self._pairs[name] = self._pairs.get(name, 0) + pair

    def mean(self, name: str, values: torch.Tensor, weights: torch.Tensor) -> None:
        self._add(name, (values * weights).sum(), weights.sum())

    def sum(self, name: str, value: torch.Tensor) -> None:
        self._sums.add(name)
        self._add(name, value, torch.zeros_like(value))

    def means(self) -> Metrics:
        names = sorted(self._pairs)
        pairs = self._ranks.total(torch.stack([self._pairs[name] for name in names])).tolist()
        metrics: Metrics = {}
        for name, (total, weight) in zip(names, pairs, strict=True):
            if name in self._sums:
                weight = self._ranks.sharing_a_batch  # each has added all of it
            metrics[name] = total / weight if weight and math.isfinite(total / weight) else None
        return metrics
