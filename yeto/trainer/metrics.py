"""A step's metrics that need no model, by verl's definitions."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from yeto.config.job import Job
from yeto.exchange.journal.steps import Step
from yeto.exchange.metrics import Metrics
from yeto.exchange.samples import Group
from yeto.families import config_number, expert_count, is_vision, text_config
from yeto.families.flops import ForwardFlops
from yeto.trainer.packing import FlatBatch
from yeto.trainer.step_plan import StepPlan

_OF_SAMPLERS = (
    *("staleness/", "idle/sampler", "timing_s/group", "response_length/clip_ratio", "num_turns/", "turns/"),
    *("timing_s/release_to_replicas", "timing_s/replica_pause", "cache/", "failures/scored", "failures/incidents"),
)


def _spread(name: str, values: list[float] | list[int]) -> Metrics:
    return {f"{name}/mean": statistics.fmean(values), f"{name}/min": min(values), f"{name}/max": max(values)}


def _lengths(groups: list[Group]) -> list[int]:
    return [group.prompt_length(sequence) + len(sequence.tokens) for group in groups for sequence in group.sequences]


def _call_metrics(groups: list[Group]) -> Metrics:
    metrics: Metrics = {}
    for kind in sorted({kind for group in groups for kind in group.calls}):
        counts = [group.calls[kind] for group in groups if kind in group.calls]
        calls = sum(count.calls for count in counts)
        metrics[f"calls/{kind}"] = calls
        metrics[f"failures/{kind}"] = sum(count.failures for count in counts)
        metrics[f"timing_s/{kind}_call"] = sum(count.seconds for count in counts) / max(calls, 1)
    return metrics


def _source_metrics(groups: list[Group], sources: Iterable[str]) -> Metrics:
    """`sources` are counted even where the step has none of their groups."""
    by_source: dict[str, list[Group]] = {source: [] for source in sources}
    for group in groups:
        if group.data_source:
            by_source.setdefault(group.data_source, []).append(group)
    metrics: Metrics = {}
    for source, own in sorted(by_source.items()):
        answers = [answer for group in own for answer in group.answers]
        metrics[f"prompts/{source}"] = len(own)
        if answers:
            metrics[f"reward/mean/{source}"] = statistics.fmean(answer.reward for answer in answers)
            metrics[f"response_length/mean/{source}"] = statistics.fmean(answer.length for answer in answers)
    return metrics


def step_metrics(step: Step, groups: list[Group], job: Job) -> Metrics:
    """Those of its groups, of each data source among them, and of the groups dropped since the step before."""
    return {
        **describe(groups, step.step),
        **_source_metrics(groups, job.prompts.weights),
        **{f"dropped/{kind}": count for kind, count in step.dropped.items()},
        **step.metrics,
    }


def describe(groups: list[Group], step: int) -> Metrics:
    answers = [answer for group in groups for answer in group.answers]
    turns = [1 + answer.tool_turns for answer in answers]
    extras = defaultdict(list)
    for answer in answers:
        for name, value in answer.extras.items():
            extras[name].append(value)
    input_tokens = sum(group.input_tokens for group in groups)
    failed = sum(answer.failure is not None for answer in answers)
    if "acc" in extras:  # an answer that failed has no extras, but it was not right
        extras["acc"] += [0] * failed
    return {
        **{f"reward_extra/{name}": statistics.fmean(values) for name, values in extras.items()},
        **_spread("reward", [answer.reward for answer in answers]),
        "reward/alike_groups": statistics.fmean(
            len({answer.reward for answer in group.answers}) == 1 for group in groups
        ),
        **_spread("response_length", [answer.length for answer in answers]),
        "response_length/clip_ratio": statistics.fmean(answer.truncated for answer in answers),
        **_spread("prompt_length", [len(group.prompt_tokens) for group in groups]),
        **_spread("staleness", [step - 1 - group.oldest_release for group in groups]),
        "num_turns/mean": statistics.fmean(turns),
        **_spread("turns", turns),
        "sequences/mean": statistics.fmean(len(answer.sequences) for answer in answers),
        **_call_metrics(groups),
        "failures/scored": failed,
        "failures/incidents": sum(answer.incident is not None for answer in answers),
        "cache/hit_rate": sum(group.cached_tokens for group in groups) / input_tokens if input_tokens else None,
        "perf/total_num_tokens": sum(_lengths(groups)),
        "timing_s/group": statistics.fmean(group.latency_s for group in groups),
        "timing_s/group_in_engines": statistics.fmean(group.engine_s for group in groups),
        "timing_s/release_to_replicas": max(filter(None, (group.release_s for group in groups)), default=None),
        "timing_s/replica_pause": max(filter(None, (group.pause_s for group in groups)), default=None),
    }


def finite_mean(values: list[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else None


class FlopCounter:
    """Counts as verl does: each answer with a prompt of its own, and skipped groups too."""

    def __init__(self, model: Any, config: dict[str, Any]) -> None:
        number = functools.partial(config_number, config)
        used = (number("num_experts_per_tok") or 1) / (expert_count(config) or 1)
        self._active = 0.0
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.dim() > 1 and not is_vision(name):
                dispatch = getattr(model.get_submodule(name.rpartition(".")[0]), "dispatch", None)
                elements = parameter.numel() * (dispatch.ranks if dispatch else 1)
                self._active += elements * used if ".experts." in name else elements
        heads = number("num_attention_heads")
        head_size = number("head_dim") or number("hidden_size") // (heads or 1)
        self._attention = head_size * heads * number("num_hidden_layers")

    def __call__(self, groups: list[Group]) -> float:
        return float(sum(6 * self._active * length + 6 * self._attention * length**2 for length in _lengths(groups)))


class WorkCounter:
    """Counts the passes that ran, with each shared prompt once. Recomputation and filler are no useful work."""

    def __init__(self, config: dict[str, Any], elements: Mapping[str, int], job: Job, frozen_models: int) -> None:
        """`frozen_models` is the number of those that the trainer itself holds."""
        self._forward = ForwardFlops(config, elements)
        layers = text_config(config)["num_hidden_layers"]
        self._backward_passes = 2 * (job.trainer.train_layers or layers) / layers
        self._extra_passes = job.scores_before_update + frozen_models

    def __call__(self, plans: Sequence[StepPlan]) -> float:
        """`plans` has one for each data-parallel rank."""
        total = 0.0
        for mini_batch in (mini_batch for plan in plans for mini_batch in plan.mini_batches):
            total += sum(self._work(batch, 1, 0) for batch in mini_batch.measured)
            total += sum(
                self._work(batch, 1 + self._extra_passes, self._backward_passes) for batch in mini_batch.learning
            )
        return total

    def _work(self, batch: FlatBatch, forwards: int, backwards: float) -> float:
        if not batch.mask.any():
            return 0
        forward = self._forward.layers(batch.shapes) + self._forward.head_of(len(batch.targets))
        return forward * (forwards + backwards) + self._forward.indexing(batch.shapes) * forwards


def pace(metrics: Metrics, seconds: float, waited: float, cards: int, sampling: float) -> Metrics:
    """`sampling` is the time that the mean sampler spent on the step's groups."""
    return {
        "timing_s/step": seconds,
        "timing_s/gen": waited,
        "perf/throughput": (metrics["perf/total_num_tokens"] or 0) / (seconds * cards),
        "idle/trainer": waited / seconds,
        "idle/sampler": max(0.0, 1 - sampling / seconds),
    }


def without_unused(metrics: Metrics, job: Job) -> Metrics:
    """A job without a reward, or without samplers, would show zeros for them."""
    prefixes: tuple[str, ...] = ()
    if not job.is_scored:
        prefixes += ("reward/",)
    if job.method.has_critic:
        prefixes += ("reward/alike_groups",)
    if not job.method.has_samplers:
        prefixes += _OF_SAMPLERS
    return {name: value for name, value in metrics.items() if not name.startswith(prefixes)}
