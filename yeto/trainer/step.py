"""One optimizer step on one batch of groups."""

import math
import statistics

import torch
import torch.distributed as dist

from yeto.config.job import Job
from yeto.exchange.metrics import Metrics
from yeto.exchange.samples import Group
from yeto.trainer.batching import MicroBatch, deal, plant
from yeto.trainer.losses import clipped_policy_loss, importance_weights, low_variance_kl
from yeto.trainer.policy import Policy


def accumulate_gradient(policy: Policy, groups: list[Group], job: Job) -> Metrics:
    device, cap = policy.device.place, job.algorithm.importance_cap
    sums: dict[str, torch.Tensor] = {}
    for trees in deal(plant(groups, job), dist.get_world_size(), job.trainer.micro_batch_tokens)[dist.get_rank()]:
        batch = MicroBatch(trees, device)
        logprobs = policy.logprobs(batch, job.rollout.temperature)
        # With one optimizer step to a batch, the proximal policy is the policy itself.
        old = logprobs.detach()
        weights = importance_weights(old, batch.sampler_logprobs, cap)
        loss = (batch.shares * weights * clipped_policy_loss(logprobs, old, batch.advantages)).sum()
        policy.backward(loss)
        by_token = {
            "rollout_corr/kl": batch.sampler_logprobs - old,
            "rollout_corr/k3_kl": low_variance_kl(batch.sampler_logprobs, old),
            "rollout_corr/rollout_is_mean": weights,
            "rollout_corr/rollout_is_ratio_fraction_high": (weights >= cap).float(),
        }
        found = {name: (values * batch.mask).sum() for name, values in by_token.items()}
        for name, value in {**found, "actor/pg_loss": loss.detach()}.items():
            sums[name] = sums.get(name, 0) + value
    totals = torch.stack(list(sums.values()))
    dist.all_reduce(totals)
    tokens = max(1, sum(sum(answer.mask) for group in groups for answer in group.answers))
    means = {
        name: total if name == "actor/pg_loss" else total / tokens
        for name, total in zip(sums, totals.tolist(), strict=True)
    }
    return {name: value if math.isfinite(value) else None for name, value in means.items()}


def describe(groups: list[Group], step: int) -> Metrics:
    """The figures that need no model."""
    answers = [answer for group in groups for answer in group.answers]
    lengths, rewards = [len(answer.tokens) for answer in answers], [answer.reward for answer in answers]
    ages = [step - 1 - group.oldest_release for group in groups]
    return {
        "reward/mean": statistics.fmean(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "response_length/mean": statistics.fmean(lengths),
        "response_length/max": max(lengths),
        "response_length/clip_ratio": statistics.fmean(answer.truncated for answer in answers),
        "staleness/mean": statistics.fmean(ages),
        "staleness/max": max(ages),
        "perf/total_num_tokens": sum(lengths) + sum(len(group.prompt_tokens) * len(group.answers) for group in groups),
    }
