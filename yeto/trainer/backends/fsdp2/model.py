"""A sharded model that holds what a sampler would serve: each weight in its stored dtype, or on a release's grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed._composable.checkpoint_activation import checkpoint
from torch.distributed.tensor import DTensor

from yeto.config.job import Job
from yeto.exchange.parameter_shapes import is_trained
from yeto.families import is_packable
from yeto.modeling.arrays import torch_dtype
from yeto.modeling.building import Binding, bind, build_empty, owner_of
from yeto.modeling.experts import stack_expert_rows
from yeto.modeling.grid import dequantize, quantize_rows, round_inputs_of
from yeto.modeling.images import Inputs
from yeto.quant.checkpoint import text_config
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.base import TokenScores
from yeto.trainer.backends.fsdp2.scoring import Scorer
from yeto.trainer.backends.fsdp2.sharding import decoder_layers, shard_by_layer
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks

Grid = dict[str, int]
"""The bits of each quantized parameter."""


@dataclass
class Shard:
    """This rank's rows of one parameter."""

    name: str
    parameter: DTensor
    shape: torch.Size
    """As transformers has it, before experts' rows were stacked."""
    rows: range
    binding: Binding
    module: Any
    master: torch.Tensor | None = None
    """None where it is frozen."""
    bits: int | None = None
    """Of the grid that it is on. 0 is none, and None is no values yet."""

    @property
    def full_shape(self) -> torch.Size:
        return self.parameter.shape

    def read(self, place: torch.device) -> torch.Tensor:
        """From the base checkpoint, in FP32."""
        values = torch.empty(len(self.rows), *self.parameter.shape[1:], dtype=torch.float32, device=place)
        self.binding.read_into(values, self.rows.start * math.prod(self.parameter.shape[1:]))
        return values


@dataclass
class Rounded:
    """A shard's master as it is stored, for the length of one refresh. The forward pass and the release share it."""

    values: torch.Tensor
    _grids: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def on_grid(self, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
        if bits not in self._grids:
            self._grids[bits] = quantize_rows(self.values, bits)
        return self._grids[bits]


class ShardedModel:
    def __init__(self, source: Source, job: Job, ranks: Ranks, *, frozen: bool = False) -> None:
        self.ranks = ranks
        self.device = ranks.device
        self.packed = is_packable(source.config)
        self.model = build_empty(source.config, self.device.compute_dtype, packed=self.packed)
        bindings = bind(self.model, source.weights)
        layers = text_config(source.config)["num_hidden_layers"]
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        stack_expert_rows(self.model)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not frozen and is_trained(name, layers, job.trainer))
        recomputes = job.trainer.activation_checkpointing
        if not frozen and (not self.device.is_host if recomputes is None else recomputes):
            for layer in decoder_layers(self.model):
                checkpoint(layer)
        self._scorer = Scorer(
            self.model,
            packed=self.packed,
            sequence_group=ranks.sequence_group,
            entropy_gradient=bool(job.algorithm.entropy_bonus),
        )
        shard_by_layer(self._scorer, self.model, ranks, job.trainer)
        self.shards = [
            Shard(
                name,
                parameter,
                shapes[name],
                ranks.own_rows(len(parameter)),
                bindings[name],
                owner_of(self.model, name),
            )
            for name, parameter in self.model.named_parameters()
        ]
        self.trained = [shard for shard in self.shards if shard.parameter.requires_grad]
        self.grid: Grid = {}
        """The grid that it trains on."""
        for name, buffer in self.model.named_buffers():
            if name in bindings:
                bindings[name].read_into(buffer)

    def grid_of(self, layout: Layout | None) -> Grid:
        """The parameters that `layout` quantizes, with their bits."""
        outputs = [output for output in layout.outputs if output.holds == "codes"] if layout else []
        widths = {name: output.bits for output in outputs for name in (output.weight.name, output.weight.stored.name)}
        grid = {}
        for shard in self.shards:
            weight = shard.binding.weights[0]
            bits = widths.get(weight.name) or widths.get(weight.stored.name)
            if bits:
                grid[shard.name] = bits
        return grid

    @torch.no_grad()
    def refresh(self, grid: Grid, take: Callable[[Shard, Rounded], None] | None = None) -> None:
        """Bring the model up to date with the masters. `take` sees each trained shard as it is rounded."""
        for shard in self.shards:
            bits = grid.get(shard.name, 0)
            if shard.master is None and shard.bits == bits:
                continue
            exact = shard.read(self.device.place) if shard.master is None else shard.master
            rounded = Rounded(exact.to(self.device.place, torch_dtype(shard.binding.weights[0].dtype)))
            served = dequantize(*rounded.on_grid(bits), self.device.compute_dtype) if bits else rounded.values
            shard.parameter.to_local().copy_(served)
            if bits or shard.bits:
                round_inputs_of(shard.module, bool(bits))
            shard.bits = bits
            if take and shard.master is not None:
                take(shard, rounded)

    def scores(self, batch: MicroBatch, temperature: float, images: Inputs | None = None) -> torch.Tensor:
        """Two rows: the sampled tokens' log-probs, and the entropies there."""
        scores: torch.Tensor = self._scorer(batch, temperature, images or {})
        if not scores.requires_grad:  # the root stays whole for a backward pass, and would miss the next refresh
            self._scorer.reshard()  # type: ignore[operator]
        return scores

    @torch.no_grad()
    def logprobs(self, batch: MicroBatch, temperature: float) -> TokenScores:
        return TokenScores(*self.scores(batch, temperature, batch.images))
