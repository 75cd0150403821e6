"""Rollout correction, by verl's arithmetic. `gap` is the trainer's log-prob of each token less the sampler's."""

import math
from collections.abc import Mapping

import torch

from yeto.algorithms.losses import LOG_RATIO_LIMIT, over_answer
from yeto.config.algorithm import Algorithm, Statistic


def raw_weights(gap: torch.Tensor, owners: torch.Tensor, settings: Algorithm) -> torch.Tensor:
    """Per token by default: a product over a long answer from a 4-bit sampler would be all but zero."""
    if settings.importance == "none":
        return torch.ones_like(gap)
    total = gap if settings.importance == "token" else over_answer(gap, owners)
    return total.detach().clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def truncated(weights: torch.Tensor, settings: Algorithm) -> torch.Tensor:
    if settings.importance == "none":
        return weights
    if settings.importance_floor is None:
        return weights.clamp(max=settings.importance_cap)
    return weights * ((weights >= settings.importance_floor) & (weights <= settings.importance_cap))


def kept(gap: torch.Tensor, owners: torch.Tensor, rules: Mapping[Statistic, tuple[float, ...]]) -> torch.Tensor:
    """The tokens that pass every rule. The bounds of k1 apply to the sampler's probability over the trainer's."""
    gap, passed = gap.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT), torch.ones_like(gap, dtype=torch.bool)
    for statistic, bounds in rules.items():
        scope, _, estimator = statistic.rpartition("_")
        values = {"k1": -gap, "k2": gap.square() / 2, "k3": gap.exp() - 1 - gap}[estimator]
        if scope != "token":
            values = over_answer(values, owners, {"seq_sum": "sum", "seq_mean": "mean", "seq_max": "amax"}[scope])
        if estimator == "k1":
            lower, upper = bounds if len(bounds) == 2 else (1 / bounds[0], bounds[0])
            passed &= (values >= math.log(lower)) & (values <= math.log(upper))
        else:
            passed &= values <= bounds[0]
    return passed
