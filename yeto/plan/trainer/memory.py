"""The trainer's peak memory on its fullest card, and on that card's host."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from yeto.algorithms.critic_job import critic_job
from yeto.config.job import Job
from yeto.config.methods import FrozenModel
from yeto.config.nodes import Island
from yeto.config.sections.trainer import Offload
from yeto.config.sections.types import Format
from yeto.exchange.models.parameter_shapes import SCALAR_HEAD, ParameterShapes, learns
from yeto.families import config_number, expert_count, has_experts, is_vision, target_patterns
from yeto.families.settings import architecture_of
from yeto.families.table import Architecture
from yeto.hardware.processor import computes_in_bf16
from yeto.plan.trainer.activations import Activations
from yeto.plan.trainer.shard_sizes import ShardSizes, shard_sizes
from yeto.quant.classifier import classifier_config

ValueT = TypeVar("ValueT")
ModelT = TypeVar("ModelT", bound="TrainerModel")
OFFLOADS: tuple[Offload, ...] = ("none", "optimizer", "full")
_CARD_RUNTIME = 3 << 30
"""The driver's context, collectives' buffers and the allocator's slack. An idle Ascend card already uses that."""
_PROCESS = 560 << 20
_HEAP_SLACK = 0.25
"""On a processor, of all that is allocated afresh in each step. The heap never shrinks there."""
_EXPERT_KERNELS = 400 << 20
"""A processor compiles and keeps a kernel for each shape of product, and each expert's batch has its own."""
FROZEN_TERMS: dict[FrozenModel, str] = {"reference": "reference model", "teacher": "teacher"}
"""What a plan calls each frozen model's memory."""
_CRITIC_TERMS = {"weights": "critic", "masters and optimizer": "critic's optimizer"}
"""What a plan calls the critic's part of each term. Its other parts are added to the policy's."""
_PARKED = ("weights", "masters and optimizer", "replicated weights", *FROZEN_TERMS.values(), *_CRITIC_TERMS.values())
_OF_ONE_UPDATE = ("summed gradients", "gradients")
_ON_HOST: dict[Offload, tuple[str, ...]] = {
    "none": (),
    "optimizer": ("masters and optimizer", "critic's optimizer"),
    "full": ("masters and optimizer", "weights", "gradients", *FROZEN_TERMS.values(), *_CRITIC_TERMS.values()),
}


def release_bytes(
    parameter_shapes: ParameterShapes, config: dict[str, Any], format: Format, trained: set[str] | None = None
) -> int:
    """As files, in which an int4 code takes a byte."""
    targeted = re.compile("|".join(target_patterns(config, format)) if format != "bf16" else "(?!)")
    total = 0
    for name, (rows, columns) in parameter_shapes.shapes.items():
        is_expert = ".experts." in name and name.endswith("_proj") and format != "bf16"
        is_quantized = is_expert or (targeted.match(name.removesuffix(".weight")) and not is_vision(name))
        if trained is None or name in trained:
            total += rows * (columns + 2 if is_quantized else 2 * columns)
    return total


def _without(terms: dict[str, int], name: str) -> dict[str, int]:
    return {other: size for other, size in terms.items() if other != name}


def _listed(terms: dict[str, int]) -> dict[str, int]:
    """Programs read the gathered layers from the plan, so they stay even where there are none."""
    return {name: size for name, size in terms.items() if size or name == "gathered layers"}


class ModelShapes(NamedTuple):
    config: dict[str, Any]
    parameter_shapes: ParameterShapes

    def as_classifier(self) -> "ModelShapes":
        """With a scalar head in place of the language head."""
        head = (architecture_of(self.config) or Architecture()).head
        shapes = {name: shape for name, shape in self.parameter_shapes.shapes.items() if name != head}
        shapes[SCALAR_HEAD] = (1, config_number(self.config, "hidden_size"))
        return ModelShapes(classifier_config(self.config), ParameterShapes.model_construct(shapes=shapes))


class RankMemory(NamedTuple):
    """One rank's bytes by what they hold, before anything is offloaded."""

    resident: dict[str, int]
    peak: dict[str, int]
    """What the fullest moment of a step holds beside those."""
    learning: int
    """The elements of the rank's trained weights."""

    def beside(self, critic: "RankMemory") -> "RankMemory":
        """The two models take turns, so only the larger of their peaks counts."""
        resident = dict(self.resident)
        for name, size in critic.resident.items():
            term = _CRITIC_TERMS.get(name, name)
            added = max(0, size - resident.get(name, 0)) if name in _OF_ONE_UPDATE else size
            resident[term] = resident.get(term, 0) + added
        peak = max(self.peak, critic.peak, key=lambda terms: sum(terms.values()))
        return RankMemory(resident, peak, max(self.learning, critic.learning))


@dataclass(frozen=True)
class Estimate:
    device: dict[str, int]
    """One card's bytes, by what they hold."""
    host: dict[str, int]
    """One rank's."""


@dataclass(frozen=True)
class TrainerModel:
    parameter_shapes: ParameterShapes
    config: dict[str, Any]
    job: Job
    formats: list[Format]
    on_cpu: bool
    value_bytes: int = 2
    """Of the precision that the trainer computes in."""
    open_keys: frozenset[str] = frozenset()
    """The trainer's keys that the job left to the plan."""
    _memo: dict[tuple[object, ...], Any] = field(default_factory=dict, compare=False, repr=False)
    """Copies share it, since the plan tries hundreds of layouts on the same parameters."""
    teacher: ParameterShapes | None = None
    sleeping_engine: int | None = None
    """With `role: both`, the bytes of an engine's weights on each card, which wait on the host while it sleeps."""
    compiles: bool = True
    """Whether its cards have a compiler for fused stretches. Ascend's have the vendor's operators instead."""
    critic: ModelShapes | None = None
    """With its scalar head."""
    value_passes: float = 0
    """If it is itself a critic: for each pass that learns, those that only find the values."""

    @classmethod
    def of(
        cls,
        island: Island,
        parameter_shapes: ParameterShapes,
        config: dict[str, Any],
        job: Job,
        formats: list[Format],
        critic: ModelShapes | None = None,
    ) -> "TrainerModel":
        """Another machine's processor may lack BF16, so it is planned for FP32."""
        on_cpu = island.family == "cpu"
        is_here = all(member.node.is_local for member in island.members)
        value_bytes = 4 if on_cpu and not (is_here and computes_in_bf16()) else 2
        base = ModelShapes(config, parameter_shapes)
        if job.method.scalar_head:
            config, parameter_shapes = base.as_classifier()
        critic = (critic or base).as_classifier() if job.method.has_critic else None
        compiles = island.family != "npu"
        return cls(parameter_shapes, config, job, formats, on_cpu, value_bytes, compiles=compiles, critic=critic)

    def critic_model(self: ModelT) -> ModelT | None:
        """The critic, as if it were alone on the same ranks."""
        if self.critic is None:
            return None
        critic_layers = config_number(self.critic.config, "num_hidden_layers")
        job = critic_job(self.job, self.config, self.critic.config)
        if sum(job.trainer.stage_layers) != critic_layers:
            even = job.trainer.model_copy(update={"pipeline_parallel": job.trainer.stages, "stage_layers": ()})
            job = job.model_copy(update={"trainer": even})
        return replace(
            self,
            config=self.critic.config,
            parameter_shapes=self.critic.parameter_shapes,
            job=job,
            critic=None,
            value_passes=1 / job.critic.updates,
        )

    @property
    def offloads(self) -> tuple[Offload, ...]:
        return OFFLOADS

    @property
    def layers(self) -> int:
        return config_number(self.config, "num_hidden_layers")

    @property
    def layers_of_a_rank(self) -> int:
        return self.layers

    @property
    def recomputed_layers(self) -> int:
        return self.job.trainer.recomputes(self.layers_of_a_rank, self.on_cpu)

    @property
    def recomputed_share(self) -> float:
        return self.recomputed_layers / self.layers_of_a_rank

    def sums_gradients_on_card(self, offload: Offload) -> bool:
        settings = self.job.trainer.model_copy(update={"offload": offload})
        return not self.job.lora and not self.on_cpu and settings.sums_gradients_on_card(self.layers)

    def activations(self) -> Activations:
        is_fused = self.job.trainer.fuses(self.on_cpu)
        return Activations(self.config, self.job, self.value_bytes, is_fused=is_fused, compiles=self.compiles)

    @property
    def trained(self) -> set[str]:
        shapes = self.parameter_shapes.shapes
        return {name for name in shapes if learns(name, shapes[name][1], self.layers, self.job.trainer, self.job.lora)}

    @property
    def frozen_models(self) -> dict[FrozenModel, ParameterShapes]:
        """The frozen models that the trainer holds. One with islands of its own costs it nothing."""
        known: dict[FrozenModel, ParameterShapes | None] = {"reference": self.parameter_shapes, "teacher": self.teacher}
        return {name: shapes for name in self.job.frozen_models if (shapes := known[name])}

    @property
    def extra_forward_passes(self) -> float:
        """For each micro-batch that learns: the old log-probs' pass, and each frozen model's."""
        if self.value_passes:
            return self.value_passes
        return self.job.scores_before_update + len(self.frozen_models)

    @property
    def checkpoint_bytes(self) -> int:
        if self.job.lora:
            optimized = self.sizes(1).factors
        else:
            optimized = sum(map(self.parameter_shapes.elements().__getitem__, self.trained))
        critic = self.critic_model()
        return 12 * optimized + (critic.checkpoint_bytes if critic else 0)

    def remember(self, key: tuple[object, ...], compute: Callable[[], ValueT]) -> ValueT:
        """For what depends only on `key`, the parameters, and which of them are trained."""
        settings = self.job.trainer
        key = (*key, id(self.parameter_shapes), settings.train_layers, settings.freeze_vision)
        if key not in self._memo:
            self._memo[key] = compute()
        value: ValueT = self._memo[key]
        return value

    def with_settings(self: ModelT, **changes: Any) -> ModelT:
        return replace(self, job=self.job.model_copy(update={"trainer": self.job.trainer.model_copy(update=changes)}))

    def shards(self, ranks: int) -> int:
        return min(self.job.trainer.shard_ranks or ranks, ranks)

    def sizes(self, ranks: int) -> ShardSizes:
        settings = self.job.trainer
        shards = self.shards(ranks)
        key = ("sizes", shards, settings.expert_parallel)
        return self.remember(
            key,
            lambda: shard_sizes(
                self.parameter_shapes, self.layers, settings, shards, self.job.lora, expert_count(self.config)
            ),
        )

    def _frozen_sizes(self, ranks: int, name: FrozenModel) -> ShardSizes:
        settings = self.job.trainer.model_copy(update={"train_layers": None, "freeze_vision": True})
        key = (name, self.shards(ranks), settings.expert_parallel)
        return self.remember(key, lambda: shard_sizes(self.frozen_models[name], 0, settings, self.shards(ranks)))

    def _snapshot_bytes(self, format: Format) -> int:
        return self.remember((format,), lambda: release_bytes(self.parameter_shapes, self.config, format, self.trained))

    def _optimizer_bytes(self, sizes: ShardSizes) -> int:
        return 16 * sizes.factors + 2 * sizes.learning if self.job.lora else 16 * sizes.learning

    def estimate(self, ranks: int, offload: Offload) -> Estimate:
        memory = self._rank_memory(ranks, offload)
        critic = self.critic_model()
        if critic:
            memory = memory.beside(critic._rank_memory(ranks, offload))
        return self._with_host(memory, offload, ranks)

    def _rank_memory(self, ranks: int, offload: Offload) -> RankMemory:
        sizes = self.sizes(ranks)
        width = self.value_bytes
        device = {
            "weights": width * sizes.held,
            "masters and optimizer": self._optimizer_bytes(sizes),
            "replicated weights": 8 * sizes.routers + width * sizes.frozen_vision,
            **dict.fromkeys(FROZEN_TERMS.values(), 0),
        }
        if self.sums_gradients_on_card(offload):
            device["summed gradients"] = 4 * sizes.learning
        phases = self._phases(ranks, offload, sizes)
        for name in self.frozen_models:
            frozen = self._frozen_sizes(ranks, name)
            device[FROZEN_TERMS[name]] = width * frozen.held
            device["replicated weights"] += 4 * frozen.routers + width * frozen.frozen_vision
            gathered = frozen.gathered[None] + 2 * max(frozen.gathered[layer] for layer in frozen.layers)
            phases.append({"gathered layers": width * gathered, "logits": self.activations().logits})
        if offload == "full":
            phases = [_without(phase, "gradients") for phase in phases]
        elif ranks == 1:  # nothing is gathered, and each gradient goes straight to its master
            one_gradient = {"gradients": 2 * width * sizes.largest_shard}
            phases = [phase | {"gathered layers": 0} | one_gradient for phase in phases]
        peak = max(phases, key=lambda phase: sum(phase.values()))
        return RankMemory(device, peak, sizes.learning)

    def _with_host(self, memory: RankMemory, offload: Offload, publishers: int) -> Estimate:
        """Adds the host's own terms, and moves to it what is offloaded. The rank has one part in `publishers`."""
        resident, peak, learning = memory
        device = dict.fromkeys(_CRITIC_TERMS.values(), 0) | resident | peak
        snapshots = 2 * sum(map(self._snapshot_bytes, self.formats))
        if "bf16" not in self.formats:
            snapshots += self._snapshot_bytes("bf16")
        host = {"process": _PROCESS, "snapshots and parents": snapshots // publishers}
        host |= {name: device.pop(name, self.value_bytes * learning) for name in _ON_HOST[offload]}
        if self.on_cpu:
            host["allocator's slack"] = int(_HEAP_SLACK * (sum(peak.values()) + host["snapshots and parents"]))
            host["process"] += _EXPERT_KERNELS * has_experts(self.config)
            return Estimate({}, _listed(host | device))
        if self.sleeping_engine is not None:
            host["sleeping engine"] = self.sleeping_engine
            host["resting trainer"] = sum(device.get(name, 0) for name in _PARKED)
            device["sleeping engine"] = _CARD_RUNTIME
        return Estimate(_listed(device) | {"runtime": _CARD_RUNTIME}, _listed(host))

    def _phases(self, ranks: int, offload: Offload, sizes: ShardSizes) -> list[dict[str, int]]:
        """What each moment that may be the peak holds, beside what is always there."""
        pass_ = self.activations()
        width = self.value_bytes
        reduced = 4 if self.job.trainer.reduce_dtype == "fp32" and self.shards(ranks) > 1 else width
        learning = sizes.gathered_learning
        first = 0 if learning[None] else min((layer for layer in sizes.layers if learning[layer]), default=0)
        held = pass_.held(sizes.layers[first:], sizes.gathered_experts, max(0, self.recomputed_layers - first))

        root = width * sizes.gathered[None]
        root_gradient = width * learning[None]
        layer_gradient = max(learning[number] for number in sizes.layers)
        largest_layer = max(sizes.gathered[number] for number in sizes.layers)
        gradients = {"gradients": width * sizes.learning}
        if self.job.trainer.expert_parallel == ranks > 1 and offload != "full":
            # Its own experts are never gathered, and their gradient is added to the masters' at once.
            own_experts = max(sizes.gathered_experts.values(), default=0)
            largest_layer = max(sizes.gathered[number] - sizes.gathered_experts[number] for number in sizes.layers)
            layer_gradient = min(layer_gradient, largest_layer)
            gradients = {"gradients": width * (sizes.learning - sizes.learning_experts + own_experts)}
        # The layer in use and the one that is fetched ahead, and the last one's gradient on its way out.
        layers = root + 2 * width * largest_layer + reduced * layer_gradient
        attention = {"attention workspace": pass_.attention_workspace, "dense DSA terms": pass_.dense_sparse_attention}
        release = {"a release's largest tensor": 11 * sizes.largest_shard}
        if self.on_cpu:  # the heap does not shrink from one moment to the next
            layers += width * layer_gradient + root_gradient
            logits = pass_.logits // 6 * width
            if not self.recomputed_layers:
                logits += pass_.earlier_logits
            return [
                {"gathered layers": layers, "activations": held.in_layer, "logits": logits, **attention},
                {"gathered layers": layers + reduced * learning[None], "activations": held.one_layer, **gradients},
                release,
            ]

        layers += root_gradient // 2  # the head's
        in_experts = held.in_layer + pass_.backward_peak(bool(sizes.gathered_experts))
        after_experts = held.in_layer - held.one_layer // 4
        return [
            {"gathered layers": root + root_gradient, "activations": held.at_head, "logits": pass_.logits},
            {"gathered layers": layers, "activations": in_experts},
            {"gathered layers": layers + width * layer_gradient, "activations": after_experts, **attention},
            {"gathered layers": layers + width * layer_gradient, "activations": held.one_layer, **gradients},
            {"gathered layers": root_gradient + reduced * (learning[None] + layer_gradient), **gradients},
            release,
        ]
