"""The objective of RL and of on-policy distillation: advantages, corrected for the gap to the sampler."""

from dataclasses import dataclass

import torch

from yeto.algorithms import correction, losses
from yeto.algorithms.objectives.base import Fixed, ObjectiveContext, SampledTokens, Scores, TokenScores, Totals
from yeto.algorithms.objectives.token_losses import aggregated_loss, loss_inputs
from yeto.exchange.metrics import island_kl

_TEACHER_LIMIT = 10.0


def teacher_advantages(logprobs: torch.Tensor, teacher_logprobs: torch.Tensor) -> torch.Tensor:
    """How much the teacher prefers each token.

    In a policy loss this gives the reverse KL's gradient. k1 as a loss would give none, and k3 the forward KL's.
    """
    return (teacher_logprobs - logprobs.detach()).clamp(-_TEACHER_LIMIT, _TEACHER_LIMIT)


@dataclass(frozen=True)
class PolicyGradient:
    context: ObjectiveContext

    def fix(self, batch: SampledTokens, old: TokenScores) -> Fixed:
        settings = self.context.job.algorithm
        log_ratio = (old.logprobs - batch.sampler_logprobs) * batch.mask
        raw_weights = correction.raw_weights(log_ratio, batch.answer_ids, settings)
        kept = correction.kept(log_ratio, batch.answer_ids, settings.rejection)
        fixed = Fixed(old.logprobs, correction.truncated(raw_weights, settings), batch.mask * kept)
        self._report_gap(batch, fixed, log_ratio, raw_weights > settings.importance_cap)
        return fixed

    def _report_gap(self, batch: SampledTokens, fixed: Fixed, log_ratio: torch.Tensor, capped: torch.Tensor) -> None:
        """How far the trainer's log-probs are from the sampler's."""
        metrics = self.context.metrics
        old = fixed.old_logprobs
        token_metrics = {
            "rollout_corr/kl": -log_ratio,
            "rollout_corr/k3_kl": losses.low_variance_kl(batch.sampler_logprobs, old),
            "rollout_corr/chi2_token": losses.token_ratio(old, batch.sampler_logprobs).square() - 1,
            "rollout_corr/rollout_is_mean": fixed.weights,
            "rollout_corr/rollout_is_ratio_fraction_high": capped,
            "rollout_corr/rollout_rs_masked_fraction": batch.mask - fixed.mask,
        }
        for name, values in token_metrics.items():
            metrics.mean(name, values, batch.mask)
        metrics.mean("rollout_corr/log_ppl_diff", -log_ratio, losses.equal_shares(batch.mask, batch.answer_ids))
        for island in self.context.islands:
            answer_is_from_island = torch.tensor([origin == island for origin in batch.islands], device=old.device)
            metrics.mean(island_kl(island), -log_ratio, batch.mask * answer_is_from_island[batch.answer_ids])

    def loss(self, batch: SampledTokens, fixed: Fixed, scores: Scores, totals: Totals) -> torch.Tensor:
        settings = self.context.job.algorithm
        metrics = self.context.metrics
        advantages = batch.advantages
        teacher = scores.frozen.get("teacher")
        if teacher is not None:
            taught = teacher_advantages(fixed.old_logprobs, teacher)
            advantages = settings.reward_weight * advantages + settings.distill_weight * taught
            metrics.mean("distill/kl", fixed.old_logprobs - teacher, batch.mask)
        metrics.mean("actor/ppo_kl", fixed.old_logprobs - scores.policy.logprobs, fixed.mask)
        inputs = loss_inputs(batch, fixed, scores, advantages)
        return aggregated_loss(self.context, losses.policy_loss(settings), inputs, batch, fixed, totals)
