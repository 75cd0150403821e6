"""One step: a batch of groups, in one or more optimizer steps. The methods stand in the order in which they run."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from yeto.algorithms import correction, losses
from yeto.algorithms.advantages import advantages_of_step
from yeto.algorithms.distillation import teacher_advantages
from yeto.config.job import Job
from yeto.exchange.metrics import Metrics, island_kl
from yeto.exchange.samples import Group
from yeto.modeling.attention.rows import on_device
from yeto.modeling.images import Inputs
from yeto.trainer.backends.base import ScoringModel, TokenScores, TrainBackend, score_all
from yeto.trainer.metric_reducer import MetricReducer
from yeto.trainer.packing import FlatBatch, MicroBatch, PackedGroup
from yeto.trainer.step_plan import MiniBatchPlan, StepPlan, plan_step
from yeto.trainer.teacher import teachers_logprobs


@dataclass
class Pass:
    """A micro-batch, and what the step has learned about it so far."""

    batch: MicroBatch
    learns: bool
    old: torch.Tensor | None = None
    """The policy's log-probs as the step began."""
    weights: torch.Tensor = field(init=False)
    """The importance weights."""
    mask: torch.Tensor = field(init=False)
    """The tokens that are left after rejection."""
    reference: torch.Tensor | None = field(init=False, default=None)
    """The reference model's log-probs."""
    teacher: torch.Tensor | None = field(init=False, default=None)


def _equal_share_per_answer(batch: MicroBatch) -> torch.Tensor:
    """Weights for the sampled tokens that add up to 1 over each answer."""
    lengths = losses.over_answer(batch.mask, batch.answer_ids)
    return torch.div(batch.mask, lengths.clamp(min=1))


def _island_teachers_logprobs(batch: MicroBatch) -> torch.Tensor:
    logprobs = batch.flat.teacher_logprobs  # filler has none
    return torch.zeros_like(batch.mask) if logprobs is None else on_device(logprobs, batch.mask.device)


@dataclass
class StepRunner:
    policy: TrainBackend
    reference: ScoringModel | None
    job: Job
    images: Callable[[PackedGroup], Inputs] = lambda _: {}
    report_progress: Callable[[], object] = lambda: None
    """Called after each pass, as a sign of life."""
    teacher: ScoringModel | None = None
    own_loss: losses.LossFn | None = None

    def run(
        self, groups: list[Group], lr: float, advantages: Sequence[list[float]] | None = None
    ) -> tuple[Metrics, list[float]]:
        """Train on `groups`. Returns the metrics, and the gradient norm of each optimizer step.

        The caller brings the model up to date afterwards, since a release shares that work.
        """
        if advantages is None:
            advantages = advantages_of_step(groups, self.job)
        return self.run_plan(self.plans(groups, advantages)[self.policy.ranks.rank], lr)

    def plans(
        self, groups: Sequence[Group], advantages: Sequence[list[float]], *, with_metrics: bool = True
    ) -> list[StepPlan]:
        """Each rank's share of the step. A replay has its metrics already, and skips the passes that only they need."""
        ranks = self.policy.ranks
        budget = self.job.trainer.micro_batch_tokens * ranks.sequence if self.policy.packed else 0
        plans = plan_step(
            groups,
            advantages,
            self.job,
            ranks.stage_size // ranks.sequence,
            budget,
            with_metrics=with_metrics,
            shares_prompts=self.policy.shares_prompts,
        )
        return [plans[rank % ranks.stage_size // ranks.sequence] for rank in range(ranks.world)]

    def run_plan(self, plan: StepPlan, lr: float) -> tuple[Metrics, list[float]]:
        """As `run`, given this rank's share of the step."""
        settings = self.job.algorithm
        self._reducer = MetricReducer(self.policy.ranks)
        self._islands = plan.islands
        prepared_images: dict[tuple[str, ...], Inputs] = {}
        mini_batch_passes = [self._passes(mini_batch, prepared_images) for mini_batch in plan.mini_batches]

        if self.job.scores_before_update:
            all_passes = [one_pass for passes in mini_batch_passes for one_pass in passes]
            self._score_before_update(all_passes)
            if settings.normalize_importance:
                self._normalize_weights(all_passes)

        norms: list[float] = []
        for mini_batch, passes in zip(plan.mini_batches, mini_batch_passes, strict=True):
            if norms:
                self.policy.sync_weights()
            self._score_before_update([one_pass for one_pass in passes if not one_pass.learns and one_pass.old is None])
            self._accumulate_gradient(mini_batch, passes)
            norms.append(self.policy.optimizer_step(lr))

        metrics = self._reducer.means()
        for name in ("actor/pg_loss", "actor/kl_loss"):  # they were summed over the mini-batches
            total = metrics.get(name)
            if total:
                metrics[name] = total / len(norms)
        return metrics, norms

    def measure(self, plan: StepPlan) -> float | None:
        """The mean of -log p over the sampled tokens of a plan's groups, with no gradient."""
        reducer = MetricReducer(self.policy.ranks)
        for mini_batch in plan.mini_batches:
            batches = [self._micro_batch(flat, {}) for flat in mini_batch.learning]
            for batch, scores in zip(batches, score_all(self.policy, batches, 1.0), strict=True):
                reducer.mean("loss", -scores.logprobs, batch.mask)
                self.report_progress()
        return reducer.means()["loss"]

    def _passes(self, mini_batch: MiniBatchPlan, prepared_images: dict[tuple[str, ...], Inputs]) -> list[Pass]:
        measured = [Pass(self._micro_batch(flat, prepared_images), learns=False) for flat in mini_batch.measured]
        learning = [Pass(self._micro_batch(flat, prepared_images), learns=True) for flat in mini_batch.learning]
        return measured + learning

    def _micro_batch(self, flat: FlatBatch, prepared_images: dict[tuple[str, ...], Inputs]) -> MicroBatch:
        """Each prompt's images are prepared once, whatever the passes and the models that see them."""
        batch = MicroBatch(flat, self.policy.ranks.device.place)
        for tree, digests in flat.image_digests.items():
            if tuple(digests) not in prepared_images:
                prompt = flat.inputs[flat.spans(tree)[0]].tolist()
                images = self.images(PackedGroup(prompt, images=digests))
                prepared_images[tuple(digests)] = self.policy.prepare_images(images)
                self.report_progress()
            batch.images[tree] = prepared_images[tuple(digests)]
        return batch

    def _scored_by(self, model: ScoringModel, passes: list[Pass]) -> Iterator[tuple[Pass, TokenScores]]:
        all_scores = score_all(model, [one_pass.batch for one_pass in passes], self.job.rollout.temperature)
        for one_pass, scores in zip(passes, all_scores, strict=True):
            yield one_pass, scores
            self.report_progress()

    def _score_before_update(self, passes: list[Pass]) -> None:
        for one_pass, scores in self._scored_by(self.policy, passes):
            self._compare_with_sampler(one_pass, scores)

    def _compare_with_sampler(self, one_pass: Pass, scores: TokenScores) -> None:
        """Keep the old log-probs, and work out the importance weights and the rejection mask from them."""
        settings = self.job.algorithm
        batch = one_pass.batch
        old = scores.logprobs.detach()
        log_ratio = (old - batch.sampler_logprobs) * batch.mask
        raw_weights = correction.raw_weights(log_ratio, batch.answer_ids, settings)
        one_pass.old = old
        one_pass.weights = correction.truncated(raw_weights, settings)
        one_pass.mask = batch.mask * correction.kept(log_ratio, batch.answer_ids, settings.rejection)

        self._reducer.mean("actor/entropy", scores.entropy.detach(), batch.mask)
        if self.job.is_sft:  # it has no sampler
            return
        token_metrics = {
            "rollout_corr/kl": -log_ratio,
            "rollout_corr/k3_kl": losses.low_variance_kl(batch.sampler_logprobs, old),
            "rollout_corr/chi2_token": losses.token_ratio(old, batch.sampler_logprobs).square() - 1,
            "rollout_corr/rollout_is_mean": one_pass.weights,
            "rollout_corr/rollout_is_ratio_fraction_high": raw_weights > settings.importance_cap,
            "rollout_corr/rollout_rs_masked_fraction": batch.mask - one_pass.mask,
        }
        for name, values in token_metrics.items():
            self._reducer.mean(name, values, batch.mask)
        self._reducer.mean("rollout_corr/log_ppl_diff", -log_ratio, _equal_share_per_answer(batch))
        for island in self._islands:
            answer_is_from_island = torch.tensor([origin == island for origin in batch.islands], device=old.device)
            self._reducer.mean(island_kl(island), -log_ratio, batch.mask * answer_is_from_island[batch.answer_ids])

    def _normalize_weights(self, passes: list[Pass]) -> None:
        """Divide the importance weights by their mean over the whole step."""
        sums = torch.zeros(2, device=self.policy.ranks.device.place)
        for one_pass in passes:
            counts = one_pass.batch.mask
            if self.job.algorithm.importance == "sequence":
                counts = _equal_share_per_answer(one_pass.batch)
            sums += torch.stack([(one_pass.weights * counts).sum(), counts.sum()])
        total_weight, total_count = self.policy.ranks.total(sums)
        mean_weight = total_weight / total_count
        for one_pass in passes:
            one_pass.weights = one_pass.weights / mean_weight.where(mean_weight > 1e-8, 1.0)

    def _accumulate_gradient(self, mini_batch: MiniBatchPlan, passes: list[Pass]) -> None:
        ranks = self.policy.ranks
        temperature = self.job.rollout.temperature
        learning = [one_pass for one_pass in passes if one_pass.learns]
        tokens = float(mini_batch.sampled_tokens)
        if self.job.algorithm.rejection:
            counted = passes if self.job.algorithm.count_alike_groups else learning
            kept_tokens = sum((one_pass.mask.sum() for one_pass in counted), torch.zeros((), device=ranks.device.place))
            tokens = ranks.total(kept_tokens).item() / ranks.sharing_a_batch

        if self.reference:
            for one_pass, scores in self._scored_by(self.reference, learning):
                one_pass.reference = scores.logprobs
        if self.teacher:
            all_logprobs = teachers_logprobs(self.teacher, [one_pass.batch for one_pass in learning], temperature)
            for one_pass, logprobs in zip(learning, all_logprobs, strict=True):
                one_pass.teacher = logprobs
                self.report_progress()
        elif self.job.teacher:
            for one_pass in learning:
                one_pass.teacher = _island_teachers_logprobs(one_pass.batch)

        self._reducer.sum("actor/pg_loss", torch.zeros(()))  # it is reported even if nothing learns
        self.policy.forward_backward(
            [one_pass.batch for one_pass in learning],
            temperature,
            lambda index, scores: self._loss(learning[index], scores, tokens, mini_batch.answers),
        )

    def _loss(self, one_pass: Pass, scores: TokenScores, tokens: float, answers: int) -> torch.Tensor:
        """This micro-batch's part of the loss of a mini-batch with so many tokens and answers."""
        self.report_progress()
        settings = self.job.algorithm
        batch = one_pass.batch
        if one_pass.old is None:
            self._compare_with_sampler(one_pass, scores)
        assert one_pass.old is not None

        advantages = batch.advantages
        if one_pass.teacher is not None:
            taught = teacher_advantages(one_pass.old, one_pass.teacher)
            advantages = settings.reward_weight * advantages + settings.distill_weight * taught
            self._reducer.mean("distill/kl", one_pass.old - one_pass.teacher, batch.mask)
        inputs = losses.LossInputs(
            log_probs=scores.logprobs,
            old_log_probs=one_pass.old,
            sampler_log_probs=batch.sampler_logprobs,
            ref_log_probs=one_pass.reference,
            entropy=scores.entropy,
            advantages=advantages,
            mask=one_pass.mask,
            answer_ids=batch.answer_ids,
        )
        token_loss, token_metrics = (self.own_loss or losses.loss_function(settings))(inputs)
        for name, values in token_metrics.items():
            self._reducer.mean(name, values, one_pass.mask)
        if self.job.is_sft:
            self._reducer.mean("sft/loss", -scores.logprobs, batch.mask)
        else:
            self._reducer.mean("actor/ppo_kl", one_pass.old - scores.logprobs, one_pass.mask)
        if self.job.trainer.replay_routing:
            self._reducer.mean("routing/replayed", on_device(batch.flat.replayed(), batch.mask.device), batch.mask)

        answer_lengths = losses.over_answer(one_pass.mask, batch.answer_ids) / batch.episode_shares
        longest = self.job.rollout.max_new_tokens
        shares = one_pass.mask * losses.token_share(settings.aggregation, answer_lengths, tokens, answers, longest)
        loss = (shares * one_pass.weights * token_loss).sum()
        self._reducer.sum("actor/pg_loss", loss)
        if settings.entropy_bonus:
            loss = loss - settings.entropy_bonus * (shares * scores.entropy).sum()
        if one_pass.reference is not None and settings.kl_weight:
            kl = (shares * losses.kl_estimate(scores.logprobs, one_pass.reference, settings.kl_estimator)).sum()
            self._reducer.sum("actor/kl_loss", kl)
            loss = loss + settings.kl_weight * kl
        return loss


def finite_mean(values: list[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else None
