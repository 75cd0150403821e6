"""How much better each answer is than its group, by verl's arithmetic."""

import statistics

from yeto.config.job import Job
from yeto.exchange.samples import Group


def group_advantages(rewards: list[float], normalize: bool = True) -> list[float]:
    """For one prompt's answers. A lone answer keeps its reward."""
    # statistics' mean is exact, so equal rewards give exactly 0, and no rounding error to divide by 1e-6.
    mean, deviation = (statistics.mean(rewards), statistics.stdev(rewards)) if len(rewards) > 1 else (0, 1)
    return [(reward - mean) / (deviation + 1e-6 if normalize else 1) for reward in rewards]


def overlong_penalty(length: int, limit: int, buffer: int, factor: float) -> float:
    return min(0.0, -(length - (limit - buffer)) / buffer * factor) if buffer else 0.0


def advantages_of(group: Group, job: Job) -> list[float]:
    settings = job.algorithm
    limit = job.rollout.max_new_tokens
    rewards = [
        answer.reward + overlong_penalty(len(answer.tokens), limit, settings.overlong_buffer, settings.overlong_penalty)
        for answer in group.answers
    ]
    return group_advantages(rewards, settings.normalize_advantages)
