"""Rollout correction, by verl's arithmetic. `log_ratio` is the trainer's log-prob of each token less the sampler's."""

import math
from collections.abc import Mapping

import torch

from yeto.algorithms.losses import LOG_RATIO_LIMIT, over_answer
from yeto.config.algorithm import AlgorithmConfig, Statistic

_REDUCTIONS = {"seq_sum": "sum", "seq_mean": "mean", "seq_max": "amax"}


def raw_weights(log_ratio: torch.Tensor, answer_ids: torch.Tensor, settings: AlgorithmConfig) -> torch.Tensor:
    """Importance weights. They are per token by default, as a product over a long answer would be nearly zero."""
    if settings.importance == "none":
        return torch.ones_like(log_ratio)
    if settings.importance == "sequence":
        log_ratio = over_answer(log_ratio, answer_ids)
    return log_ratio.detach().clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def truncated(weights: torch.Tensor, settings: AlgorithmConfig) -> torch.Tensor:
    if settings.importance == "none":
        return weights
    if settings.importance_floor is None:
        return weights.clamp(max=settings.importance_cap)
    return weights * ((weights >= settings.importance_floor) & (weights <= settings.importance_cap))


def _divergence(log_ratio: torch.Tensor, estimator: str) -> torch.Tensor:
    if estimator == "k1":
        return -log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    return log_ratio.exp() - 1 - log_ratio


def kept(
    log_ratio: torch.Tensor, answer_ids: torch.Tensor, rules: Mapping[Statistic, tuple[float, ...]]
) -> torch.Tensor:
    """The tokens that pass every rule. The bounds of k1 apply to the sampler's probability over the trainer's."""
    log_ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    passed = torch.ones_like(log_ratio, dtype=torch.bool)
    for statistic, bounds in rules.items():
        scope, _, estimator = statistic.rpartition("_")
        values = _divergence(log_ratio, estimator)
        if scope != "token":
            values = over_answer(values, answer_ids, _REDUCTIONS[scope])
        if estimator == "k1":
            upper = bounds[-1]
            lower = bounds[0] if len(bounds) == 2 else 1 / upper
            passed &= (values >= math.log(lower)) & (values <= math.log(upper))
        else:
            passed &= values <= bounds[0]
    return passed
