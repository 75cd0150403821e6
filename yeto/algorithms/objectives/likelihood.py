"""The objective of SFT: the log-probs of the given answers."""

from dataclasses import dataclass

import torch

from yeto.algorithms.losses import LossInputs, LossOutput
from yeto.algorithms.objectives.base import Fixed, ObjectiveContext, SampledTokens, Scores, TokenScores, Totals
from yeto.algorithms.objectives.token_losses import aggregated_loss, loss_inputs


def _negative_logprobs(inputs: LossInputs) -> LossOutput:
    return LossOutput(-inputs.log_probs, {})


@dataclass(frozen=True)
class Likelihood:
    context: ObjectiveContext

    def fix(self, batch: SampledTokens, old: TokenScores) -> Fixed:
        return Fixed(old.logprobs, torch.ones_like(batch.mask), batch.mask)

    def loss(self, batch: SampledTokens, fixed: Fixed, scores: Scores, totals: Totals) -> torch.Tensor:
        self.context.metrics.mean("sft/loss", -scores.policy.logprobs, batch.mask)
        inputs = loss_inputs(batch, fixed, scores, batch.advantages)
        return aggregated_loss(self.context, _negative_logprobs, inputs, batch, fixed, totals)
