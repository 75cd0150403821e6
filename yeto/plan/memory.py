"""The trainer's peak memory on its fullest card, and on that card's host."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from yeto.config.job import Format, Job, Offload
from yeto.config.nodes import Island
from yeto.exchange.parameter_shapes import ParameterShapes, is_trained, layer_of
from yeto.families import has_experts, is_vision, target_patterns
from yeto.hardware.processor import computes_in_bf16
from yeto.plan.activations import Activations
from yeto.quant.checkpoint import text_config

OFFLOADS: tuple[Offload, ...] = ("none", "optimizer", "full")
_CARD_RUNTIME = 3 << 30
"""The driver's context, collectives' buffers and the allocator's slack. An idle Ascend card already uses that."""
_PROCESS = 560 << 20
_HEAP_SLACK = 0.25
"""On a processor, of all that is allocated afresh in each step. The heap never shrinks there."""
_EXPERT_KERNELS = 400 << 20
"""A processor compiles and keeps a kernel for each shape of product, and each expert's batch has its own."""
_ON_HOST: dict[Offload, tuple[str, ...]] = {
    "none": (),
    "optimizer": ("masters and optimizer",),
    "full": ("masters and optimizer", "weights", "gradients", "reference model"),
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

    @classmethod
    def of(
        cls, island: Island, parameter_shapes: ParameterShapes, config: dict[str, Any], job: Job, formats: list[Format]
    ) -> "TrainerModel":
        """Another machine's processor may lack BF16, so it is planned for FP32."""
        on_cpu = island.family == "cpu"
        is_here = all(member.node.is_local for member in island.members)
        return cls(
            parameter_shapes, config, job, formats, on_cpu, 4 if on_cpu and not (is_here and computes_in_bf16()) else 2
        )

    @property
    def trained(self) -> set[str]:
        layers = text_config(self.config)["num_hidden_layers"]
        return {name for name in self.parameter_shapes.shapes if is_trained(name, layers, self.job.trainer)}

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * sum(rows * columns for rows, columns in map(self.parameter_shapes.shapes.__getitem__, self.trained))

    def estimate(self, ranks: int, offload: Offload) -> Estimate:
        shards = min(self.job.trainer.shard_ranks or ranks, ranks)
        trained = self.trained
        held = Counter[int | None]()
        learning = Counter[int | None]()
        for name, (rows, columns) in self.parameter_shapes.shapes.items():
            held[layer_of(name)] += -(-rows // shards) * columns
            learning[layer_of(name)] += -(-rows // shards) * columns * (name in trained)
        device = {
            "weights": self.value_bytes * held.total(),
            "masters and optimizer": 16 * learning.total(),
            "reference model": self.value_bytes * held.total() * bool(self.job.algorithm.kl_weight),
        }
        phases = self._phases(shards, held, learning)
        if offload == "full":
            phases = [{name: size for name, size in phase.items() if name != "gradients"} for phase in phases]
        peak = max(phases, key=lambda phase: sum(phase.values()))
        device |= peak
        streams = [
            release_bytes(self.parameter_shapes, self.config, format, trained) // ranks for format in self.formats
        ]
        archive = (
            0 if "bf16" in self.formats else release_bytes(self.parameter_shapes, self.config, "bf16", trained) // ranks
        )
        host = {"process": _PROCESS, "snapshots and parents": 2 * sum(streams) + archive}
        host |= {name: device.pop(name, self.value_bytes * learning.total()) for name in _ON_HOST[offload]}
        if self.on_cpu:
            host["allocator's slack"] = int(_HEAP_SLACK * (sum(peak.values()) + host["snapshots and parents"]))
            host["process"] += _EXPERT_KERNELS * has_experts(self.config)
            return Estimate({}, dict(Counter(host) + Counter(device)))
        return Estimate({name: size for name, size in device.items() if size} | {"runtime": _CARD_RUNTIME}, host)

    def _phases(self, shards: int, held: Counter[int | None], learning: Counter[int | None]) -> list[dict[str, int]]:
        """As the backward pass begins, as it ends, and while a release is copied out."""
        pass_ = Activations(self.config, self.job, self.value_bytes)
        width = self.value_bytes
        layers = [layer for layer in held if layer is not None]
        with_experts = {layer_of(name) for name in self.parameter_shapes.shapes if ".experts." in name}
        first = 0 if learning[None] else min((layer for layer in layers if learning[layer]), default=0)
        kept = [pass_.layer(layer, layer in with_experts) for layer in layers if layer >= first]
        recomputes = self.job.trainer.activation_checkpointing
        if not self.on_cpu if recomputes is None else recomputes:
            kept = [max(kept), pass_.layer_input * len(kept)]
        layer = shards * max(held[number] for number in layers)
        root = shards * held[None]
        reduced = 4 if self.job.trainer.reduce_dtype == "fp32" and shards > 1 else width
        sizes = {name: rows * columns for name, (rows, columns) in self.parameter_shapes.shapes.items()}
        # The layer in use and the next, its gradient, the last one's on its way out, and experts' being stacked.
        gathered = width * (root + 2 * layer) + (width + reduced) * shards * max(learning[number] for number in layers)
        gathered += width * max((size for name, size in sizes.items() if ".experts." in name), default=0)
        root_gradient = width * shards * learning[None]
        largest = max(sizes.values())
        logits = pass_.logits // 6 * width if self.on_cpu else pass_.logits
        return [
            {
                "gathered layers": gathered + root_gradient,
                "activations": sum(kept),
                "logits": logits,
                "dense DSA terms": pass_.dense_sparse_attention,
            },
            {
                "gathered layers": gathered + (width + reduced) * root_gradient // width,
                "gradients": width * learning.total(),
                "activations": max(kept),
            },
            {"a release's largest tensor": 2 * largest * (shards > 1) + 11 * largest // shards},
        ]
