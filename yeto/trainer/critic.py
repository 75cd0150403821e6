"""PPO's critic: it values a step's tokens, gives the policy's plan its advantages, and learns the returns.

It takes the policy's micro-batches. An episode may lie on several ranks, so the first rank works out all advantages.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from yeto.algorithms.critic_job import critic_job
from yeto.algorithms.gae import Targets, explained_variance, step_targets
from yeto.algorithms.objectives.base import TokenScores, Totals
from yeto.algorithms.objectives.value import value_loss
from yeto.config.job import Job
from yeto.exchange.metrics import Metrics
from yeto.exchange.nodes.assignment import WorkerContext
from yeto.exchange.samples import Group
from yeto.exchange.teacher_scores import STAND_IN_TOKEN
from yeto.modeling.attention.rows import on_device
from yeto.modeling.images import Inputs
from yeto.modeling.structure.own_code import load_own_code
from yeto.quant.classifier import as_classifier
from yeto.quant.files.tensor_file import Array
from yeto.quant.source import Source
from yeto.trainer.backends.base import TrainBackend, score_all
from yeto.trainer.backends.factory import trained_model
from yeto.trainer.backends.masters import TrainedWeights
from yeto.trainer.broadcasts import gather, scatter
from yeto.trainer.frozen_models import with_findings
from yeto.trainer.metric_reducer import MetricReducer
from yeto.trainer.metrics import finite_mean
from yeto.trainer.micro_batches import BatchLoader
from yeto.trainer.packing import FlatBatch, MicroBatch
from yeto.trainer.ranks import Ranks
from yeto.trainer.step_plan import MiniBatchPlan, StepPlan
from yeto.trainer.trees import PackedGroup


def load_critic(
    context: WorkerContext, job: Job, base: Source, ranks: Ranks, report_progress: Callable[[], object]
) -> TrainedWeights:
    """From critic.model, or else from the policy's base. It has no grid, since no sampler serves it."""
    source = base
    if job.critic.model:
        folder = Path(context.assignment.folders["critic"])
        if job.trust_remote_code:
            load_own_code(folder)
        source = with_findings(Source.open(folder), context.journal.state.spec.critic_findings)
    settings = critic_job(job, base.config, source.config)
    return trained_model(as_classifier(source), None, settings, ranks, report_progress)


class ValuePass(NamedTuple):
    batch: MicroBatch
    old_values: torch.Tensor
    """The critic's, as the step began."""
    returns: torch.Tensor


class CriticResult(NamedTuple):
    plan: StepPlan
    """This rank's, with each token's advantage."""
    metrics: Metrics
    """Only the first rank has them all."""


def _numbers_in_step(plan: StepPlan) -> Iterator[tuple[Array, Array]]:
    """For each micro-batch: which of its tokens are no filler, and their numbers among the step's sampled tokens."""
    first = 0
    for mini_batch in plan.mini_batches:
        for flat in mini_batch.learning:
            counts = flat.mask > 0
            yield counts, first + flat.sample_numbers[counts]
        first += mini_batch.sampled_tokens


def _joined_values(plans: Sequence[StepPlan], values_by_rank: Sequence[list[Array]]) -> Array:
    """The values of all the step's sampled tokens."""
    values = np.empty(sum(mini_batch.sampled_tokens for mini_batch in plans[0].mini_batches), np.float32)
    for plan, own_values in zip(plans, values_by_rank, strict=True):
        for (counts, numbers), batch_values in zip(_numbers_in_step(plan), own_values, strict=False):
            values[numbers] = batch_values[counts]
    return values


def _share_of(targets: Targets, plan: StepPlan) -> list[Targets]:
    """The targets of each of a rank's micro-batches."""
    shares = []
    for counts, numbers in _numbers_in_step(plan):
        share = Targets(*np.zeros((2, len(counts)), np.float32))
        share.advantages[counts] = targets.advantages[numbers]
        share.returns[counts] = targets.returns[numbers]
        shares.append(share)
    return shares


def _with_advantages(plan: StepPlan, targets: Sequence[Targets]) -> StepPlan:
    remaining = iter(targets)
    mini_batches = []
    for mini_batch in plan.mini_batches:
        learning = [replace(flat, advantages=next(remaining).advantages) for flat in mini_batch.learning]
        mini_batches.append(replace(mini_batch, learning=learning))
    return replace(plan, mini_batches=mini_batches)


def _describe(values: Array, returns: Array) -> Metrics:
    if not len(values) or not np.isfinite(values).all():
        return dict.fromkeys(("critic/values/mean", "critic/returns/mean", "critic/explained_variance"))
    return {
        "critic/values/mean": float(values.mean(dtype=np.float64)),
        "critic/returns/mean": float(returns.mean(dtype=np.float64)),
        "critic/explained_variance": explained_variance(values, returns),
    }


@dataclass
class CriticRunner:
    model: TrainBackend
    job: Job
    images: Callable[[PackedGroup], Inputs] = lambda _: {}
    report_progress: Callable[[], object] = lambda: None

    def train(self, groups: Sequence[Group], plans: Sequence[StepPlan], plan: StepPlan, lr: float) -> CriticResult:
        """`plan` is this rank's. Only the first rank has the groups and every rank's `plans`."""
        started = time.monotonic()
        batches = self.load(plan)
        values = self.values(batches)
        targets, metrics = self._targets(groups, plans, values)
        passes = [
            ValuePass(batch, old_values, on_device(own.returns, old_values.device))
            for batch, old_values, own in zip(batches, values, targets, strict=True)
        ]
        metrics |= self.update(plan, passes, lr)
        metrics |= {"critic/lr": lr, "timing_s/update_critic": time.monotonic() - started}
        return CriticResult(_with_advantages(plan, targets), metrics)

    def load(self, plan: StepPlan) -> list[MicroBatch]:
        loader = BatchLoader(self.model, self.images, self.report_progress)
        return [loader.load(self._readable(flat)) for mini_batch in plan.mini_batches for flat in mini_batch.learning]

    def _readable(self, flat: FlatBatch) -> FlatBatch:
        """The critic chooses its own experts. It may have no vision tower, and fewer rows of padding in its table."""
        network = self.model.model
        vocabulary = network.get_input_embeddings().num_embeddings
        inputs = np.where(flat.inputs < vocabulary, flat.inputs, STAND_IN_TOKEN)
        images = flat.image_digests if getattr(network.config, "vision_config", None) else {}
        return replace(flat, inputs=inputs, routes={}, image_digests=images)

    def values(self, batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Each sampled token's value is read at the position that predicts it."""
        values = []
        for scores in score_all(self.model, batches, temperature=1.0):
            values.append(scores.logprobs)
            self.report_progress()
        return values

    def _targets(
        self, groups: Sequence[Group], plans: Sequence[StepPlan], values: list[torch.Tensor]
    ) -> tuple[list[Targets], Metrics]:
        ranks = self.model.ranks
        speaks_for_its_peers = ranks.stage == 0 and ranks.rank % ranks.sequence == 0
        values_by_rank = gather([own.cpu().numpy() for own in values] if speaks_for_its_peers else [])
        if not ranks.is_first:
            return scatter([]), {}
        step_values = _joined_values(plans, values_by_rank)
        targets = step_targets(groups, step_values, self.job)
        self.report_progress()
        return scatter([_share_of(targets, plan) for plan in plans]), _describe(step_values, targets.returns)

    def update(self, plan: StepPlan, passes: Sequence[ValuePass], lr: float) -> Metrics:
        """Go through the mini-batches critic.updates times, with an optimizer step for each."""
        reducer = MetricReducer(self.model.ranks)
        reducer.sum("critic/loss", torch.zeros(()))  # it is reported even if no token counts
        remaining = iter(passes)
        by_mini_batch = [(each, [next(remaining) for _ in each.learning]) for each in plan.mini_batches]
        norms = []
        for mini_batch, own_passes in by_mini_batch * self.job.critic.updates:
            loss = functools.partial(self._loss, reducer, mini_batch, own_passes)
            self.model.forward_backward([one_pass.batch for one_pass in own_passes], 1.0, loss)
            norms.append(self.model.optimizer_step(lr))
            self.model.sync_weights()
        metrics = reducer.means()
        total = metrics["critic/loss"]
        return metrics | {
            "critic/loss": total and total / len(norms),
            "critic/grad_norm": finite_mean(norms),
            "critic/skipped": sum(not math.isfinite(norm) for norm in norms),
        }

    def _loss(
        self,
        reducer: MetricReducer,
        mini_batch: MiniBatchPlan,
        passes: Sequence[ValuePass],
        index: int,
        scores: TokenScores,
    ) -> torch.Tensor:
        self.report_progress()
        batch, old_values, returns = passes[index]
        totals = Totals(mini_batch.sampled_tokens, mini_batch.answers)
        return value_loss(self.job, reducer, batch, scores.logprobs, old_values, returns, totals)
