"""One step: a batch of groups, in one or more optimizer steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from yeto.algorithms import correction, losses
from yeto.algorithms.advantages import advantages_of
from yeto.config.job import Job
from yeto.exchange.metrics import Metrics, island_kl
from yeto.exchange.samples import Group
from yeto.modeling.images import Inputs
from yeto.trainer.metric_reducer import MetricReducer
from yeto.trainer.network import ShardedModel
from yeto.trainer.packing import MicroBatch, PackedGroup, assign_micro_batches, pack_groups
from yeto.trainer.policy import Policy

MEASURED_TOKENS = 1024
"""Groups that can give no gradient are skipped, once the step's diagnostics rest on so many sampled tokens."""


@dataclass
class Pass:
    batch: MicroBatch
    learns: bool
    old: torch.Tensor | None = None
    """The proximal policy's log-probs: the trainer's own, as the step began."""
    weights: torch.Tensor = field(init=False)
    mask: torch.Tensor = field(init=False)
    """What is left after rejection."""


def _sampled(group: Group) -> int:
    return sum(sum(answer.mask) for answer in group.answers)


@dataclass
class StepRunner:
    policy: Policy
    reference: ShardedModel | None
    job: Job
    images: Callable[[PackedGroup], Inputs] = lambda _: {}
    report_progress: Callable[[], object] = lambda: None
    """Called after each pass, as a sign of life."""

    def run(self, groups: list[Group], lr: float) -> tuple[Metrics, list[float]]:
        """The figures, and each optimizer step's gradient norm. The network is left one refresh behind."""
        settings = self.job.algorithm
        count = self.job.trainer.mini_batches
        tally = MetricReducer(self.policy.ranks)
        norms = list[float]()
        self._islands = sorted({group.island for group in groups})
        parts = [groups[part * len(groups) // count : (part + 1) * len(groups) // count] for part in range(count)]
        plans = [self._passes(part) for part in parts]
        if count > 1 or settings.rejection or settings.normalize_importance:
            self._look_ahead([each for plan in plans for each in plan], tally)
        for part, plan in zip(parts, plans, strict=True):
            if norms:
                self.policy.refresh(self.policy.grid)
            self._accumulate(part, plan, tally)
            norms.append(self.policy.step(lr))
        metrics = tally.means()
        for name in ("actor/pg_loss", "actor/kl_loss"):
            value = metrics.get(name)
            if value:
                metrics[name] = value / count
        return metrics, norms

    def _passes(self, groups: list[Group]) -> list[Pass]:
        settings = self.job.algorithm
        ranks = self.policy.ranks
        every_token_learns = settings.entropy_bonus or settings.kl_weight
        learning = [group for group in groups if every_token_learns or any(advantages_of(group, self.job))]
        measured = list[Group]()
        chosen = {id(group) for group in learning}
        tokens = sum(map(_sampled, learning))
        islands = {group.island for group in learning}
        needs_all = settings.rejection or settings.normalize_importance
        for group in (group for group in groups if id(group) not in chosen):
            if needs_all or tokens < MEASURED_TOKENS or group.island not in islands:
                measured.append(group)
                tokens = tokens + _sampled(group)
                islands = islands | {group.island}
        budget = self.job.trainer.micro_batch_tokens * ranks.sequence if self.policy.packed else 0
        return [
            Pass(MicroBatch(trees, ranks.device.place), learns)
            for learns, own in ((False, measured), (True, learning))
            for trees in assign_micro_batches(
                pack_groups(own, self.job, budget), ranks.world // ranks.sequence, budget
            )[ranks.rank // ranks.sequence]
        ]

    def _scores(self, network: ShardedModel, batch: MicroBatch, *, learns: bool = False) -> torch.Tensor:
        with torch.set_grad_enabled(learns):
            scores = network.scores(batch, self.job.rollout.temperature, self.images(batch.trees[0]))
        self.report_progress()
        return scores

    def _look_ahead(self, passes: list[Pass], tally: MetricReducer) -> None:
        """A pass without gradients over the whole step, for what must be known before the first update."""
        sums = torch.zeros(2, device=self.policy.device.place)
        for each in passes:
            batch = each.batch
            self._correct(each, self._scores(self.policy, batch), tally)
            by_answer = self.job.algorithm.importance == "sequence"
            counts = batch.mask / losses.over_answer(batch.mask, batch.owners).clamp(min=1) if by_answer else batch.mask
            sums += torch.stack([(each.weights * counts).sum(), counts.sum()])
        weight, count = self.policy.ranks.total(sums).tolist()
        if self.job.algorithm.normalize_importance and count and weight / count > 1e-8:
            for each in passes:
                each.weights = each.weights / (weight / count)

    def _correct(self, own: Pass, scores: torch.Tensor, tally: MetricReducer) -> None:
        batch = own.batch
        settings = self.job.algorithm
        own.old, entropy = scores.detach()
        gap = (own.old - batch.sampler_logprobs) * batch.mask
        raw = correction.raw_weights(gap, batch.owners, settings)
        own.weights = correction.truncated(raw, settings)
        own.mask = batch.mask * correction.kept(gap, batch.owners, settings.rejection)
        by_token = {
            "actor/entropy": entropy,
            "rollout_corr/kl": -gap,
            "rollout_corr/k3_kl": losses.low_variance_kl(batch.sampler_logprobs, own.old),
            "rollout_corr/chi2_token": losses.token_ratio(own.old, batch.sampler_logprobs).square() - 1,
            "rollout_corr/rollout_is_mean": own.weights,
            "rollout_corr/rollout_is_ratio_fraction_high": raw > settings.importance_cap,
            "rollout_corr/rollout_rs_masked_fraction": batch.mask - own.mask,
        }
        for name, values in by_token.items():
            tally.mean(name, values, batch.mask)
        tally.mean(
            "rollout_corr/log_ppl_diff", -gap, batch.mask / losses.over_answer(batch.mask, batch.owners).clamp(min=1)
        )
        for island in filter(None, self._islands):
            from_there = torch.tensor([each == island for each in batch.islands], device=gap.device)[batch.owners]
            tally.mean(island_kl(island), -gap, batch.mask * from_there)

    def _accumulate(self, groups: list[Group], passes: list[Pass], tally: MetricReducer) -> None:
        settings = self.job.algorithm
        ranks = self.policy.ranks
        tokens = float(sum(map(_sampled, groups)))
        answers = sum(len(group.answers) for group in groups)
        if settings.rejection:
            tokens = ranks.total(torch.stack([each.mask.sum() for each in passes]).sum()).item() / ranks.sequence
        tally.sum("actor/pg_loss", torch.zeros(()))
        for own in passes:
            if not own.learns:
                if own.old is None:
                    self._correct(own, self._scores(self.policy, own.batch), tally)
                continue
            reference = self._scores(self.reference, own.batch)[0] if self.reference else None
            scores = self._scores(self.policy, own.batch, learns=True)
            if own.old is None:
                self._correct(own, scores, tally)
            lengths = losses.over_answer(own.mask, own.batch.owners)
            shares = own.mask * losses.token_share(
                settings.aggregation, lengths, tokens, answers, self.job.rollout.max_new_tokens
            )
            self.policy.backward(self._loss(own, scores, reference, shares, tally))

    def _loss(
        self,
        own: Pass,
        scores: torch.Tensor,
        reference: torch.Tensor | None,
        shares: torch.Tensor,
        tally: MetricReducer,
    ) -> torch.Tensor:
        settings = self.job.algorithm
        batch = own.batch
        (logprobs, entropy) = scores
        assert own.old is not None
        if settings.name == "gspo":
            ratio = losses.sequence_ratio(logprobs, own.old, own.mask, batch.owners)
            dual_clip = None
        else:
            ratio = losses.token_ratio(logprobs, own.old)
            dual_clip = settings.dual_clip
        by_token, clipped, bounded = losses.clipped_policy_loss(
            ratio, batch.advantages, settings.clip_low, settings.clip_high, dual_clip
        )
        loss = tally.sum("actor/pg_loss", (shares * own.weights * by_token).sum())
        tally.mean("actor/pg_clipfrac", clipped, own.mask)
        tally.mean("actor/pg_clipfrac_lower", bounded, own.mask)
        tally.mean("actor/ppo_kl", own.old - logprobs, own.mask)
        if settings.entropy_bonus:
            loss = loss - settings.entropy_bonus * (shares * entropy).sum()
        if reference is not None:
            kl = (shares * losses.kl_estimate(logprobs, reference, settings.kl_estimator)).sum()
            loss = loss + settings.kl_weight * tally.sum("actor/kl_loss", kl)
        return loss


def finite_mean(values: list[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else None
