"""A sharded model that holds what a sampler would serve: each weight in its stored dtype, or on a release's grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from yeto.config.job import Job, Trainer
from yeto.exchange.parameter_shapes import learns
from yeto.families import ADAPTERS_TRANSFORMERS, has_experts, is_packable, modes_off, trains_packed
from yeto.families.attention import attention_sizes
from yeto.hardware.versions import series
from yeto.modeling.arrays import torch_dtype
from yeto.modeling.binding import Binding, bind
from yeto.modeling.building import build_empty, owner_of
from yeto.modeling.devices import HOST
from yeto.modeling.experts import expert_modules, stack_expert_rows
from yeto.modeling.grid import dequantize, quantize_rows, round_inputs_of
from yeto.modeling.head import use_fp32_head
from yeto.modeling.images import Inputs
from yeto.modeling.kernels.choosing import kernels_for
from yeto.modeling.parking import Resident
from yeto.modeling.recompute import recompute_layer
from yeto.modeling.routing import Steering
from yeto.quant.grid import activation_bits
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.base import TokenScores
from yeto.trainer.backends.fsdp2.lora import LoraWeight
from yeto.trainer.backends.fsdp2.scoring import Scorer
from yeto.trainer.backends.fsdp2.sharding import allocate_shards, decoder_layers, shard_parameters
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks

Grid = dict[str, int]
"""The bits of each quantized parameter."""


@dataclass
class Shard:
    """This rank's rows of one parameter."""

    name: str
    parameter: torch.Tensor
    """A DTensor, or the whole parameter where every rank holds it."""
    shape: torch.Size
    """As transformers has it, before experts' rows were stacked."""
    rows: range
    """Of the whole parameter, whichever experts this rank has."""
    binding: Binding
    module: Any
    master: torch.Tensor | None = None
    """None where it is frozen."""
    bits: int | None = None
    """Of the grid that it is on. 0 is none, and None is no values yet."""
    of_experts: bool = False
    lora: LoraWeight | None = None
    """In place of a master."""

    @property
    def learns(self) -> bool:
        return self.master is not None or self.lora is not None

    def exact(self, place: torch.device) -> torch.Tensor:
        """Its newest values, in FP32."""
        if self.lora:
            return self.lora.merged(place)
        return self.read(place) if self.master is None else self.master

    def add_gradient(self, gradient: torch.Tensor, weight: float = 1) -> None:
        if self.lora:
            self.lora.add_gradient(gradient, weight)
        else:
            assert self.master is not None and self.master.grad is not None
            self.master.grad.add_(gradient.to(self.master.device), alpha=weight)

    @property
    def is_replicated(self) -> bool:
        return not isinstance(self.parameter, DTensor)

    @property
    def full_shape(self) -> torch.Size:
        row = self.parameter.shape[1:]
        return torch.Size([math.prod(self.shape) // math.prod(row), *row])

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


def _has_list_of_experts(layer: Any) -> bool:
    return any(isinstance(module, torch.nn.ModuleList) for module in layer.modules())


def _use_every_parameter(layer: Any, inputs: Any, outputs: Any) -> Any:
    """Add a zero that depends on them all. A model's code may skip some, and ranks must reduce the same gradients."""
    always_used = {parameter for experts in expert_modules(layer) for parameter in experts.parameters()}
    others = (parameter for parameter in layer.parameters() if parameter not in always_used)
    zero = sum(parameter.flatten()[0] * 0 for parameter in others if parameter.requires_grad)
    hidden = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    hidden = (hidden + zero).to(hidden.dtype)
    return hidden if isinstance(outputs, torch.Tensor) else (hidden, *outputs[1:])


class ShardedModel:
    def __init__(
        self,
        source: Source,
        job: Job,
        ranks: Ranks,
        *,
        frozen: bool = False,
        report_progress: Callable[[], object] = lambda: None,
    ) -> None:
        """`report_progress` is called for each layer of a pass, and for each tensor that is loaded or refreshed."""
        config = source.config
        self.ranks = ranks
        self.device = ranks.device
        self.report_progress = report_progress
        self.kernels = kernels_for(self.device, attention_sizes(config), has_experts(config))
        has_adapters = series(transformers.__version__) >= ADAPTERS_TRANSFORMERS
        self.packed = trains_packed(config) if has_adapters else is_packable(config)
        self.shares_prompts = self.packed and "shared_prompts" not in modes_off(config)
        self.model, bindings = self._build(source)
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}

        if job.has_fp32_head:
            use_fp32_head(self.model)
        stack_expert_rows(self.model)
        layers = len(decoder_layers(self.model))
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(
                not frozen and learns(name, math.prod(parameter.shape[1:]), layers, job.trainer, job.lora)
            )
        self._freezes_vision = job.trainer.freeze_vision
        recomputes = not frozen and job.trainer.recomputes(self.device.is_host)
        self._prepare_layers(recomputes=recomputes)
        self._scorer = Scorer(
            self.model,
            packed=self.packed,
            sequence_group=ranks.sequence_group,
            entropy_gradient=job.algorithm.needs_entropy_gradient,
            kernels=self.kernels,
            keeps_logits=self.device.is_host and not recomputes,
            steering=None if frozen else Steering(self.model),  # a reference model routes freely
        )
        shard_parameters(self._scorer, self.model, ranks, job.trainer)
        self._allocate(job.trainer)

        self.shards = [
            self._shard(name, parameter, shapes[name], bindings[name])
            for name, parameter in self.model.named_parameters()
        ]
        self.trained = [shard for shard in self.shards if shard.parameter.requires_grad]
        self.grid: Grid = {}
        """The grid that it trains on."""
        for name, buffer in self.model.named_buffers():
            if name in bindings:
                bindings[name].read_into(buffer)

    def _build(self, source: Source) -> tuple[Any, dict[str, Binding]]:
        model = build_empty(source.config, self.device.compute_dtype, packed=self.packed)
        return model, bind(model, source.weights)

    def _allocate(self, settings: Trainer) -> None:
        allocate_shards(self._scorer, self.model, self.ranks, settings)

    def _prepare_layers(self, *, recomputes: bool) -> None:
        def report_now_and_in_backward(layer: Any, inputs: Any, outputs: Any) -> None:
            self.report_progress()
            hidden = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            if hidden.requires_grad:
                hidden.register_hook(report_gradient)

        def report_gradient(gradient: torch.Tensor) -> None:
            self.report_progress()

        for experts in expert_modules(self.model):
            experts.grouped_product = self.kernels.grouped_product
        for layer in decoder_layers(self.model):
            layer.register_forward_hook(report_now_and_in_backward)
            if self.ranks.world > 1 and (not self.packed or _has_list_of_experts(layer)):
                layer.register_forward_hook(_use_every_parameter)
            if recomputes:
                recompute_layer(layer)

    def _shard(self, name: str, parameter: torch.Tensor, shape: torch.Size, binding: Binding) -> Shard:
        module = owner_of(self.model, name)
        of_experts = hasattr(module, "dispatch")
        row_count = len(parameter) * self.ranks.experts if of_experts else len(parameter)
        rows = self.ranks.own_rows(row_count, of_experts=of_experts)
        if not isinstance(parameter, DTensor) and not parameter.requires_grad:
            rows = range(row_count)  # each rank reads it whole, since it has no master to shard
        return Shard(name, parameter, shape, rows, binding, module, of_experts=of_experts)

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
            if not shard.learns and shard.bits == bits:
                continue
            exact = shard.exact(self.device.place)
            rounded = Rounded(exact.to(self.device.place, torch_dtype(shard.binding.weights[0].dtype)))
            served = dequantize(*rounded.on_grid(bits), self.device.compute_dtype, bits) if bits else rounded.values
            if isinstance(shard.parameter, DTensor):
                shard.parameter.to_local().copy_(served)
            elif shard.parameter.requires_grad:
                shard.parameter.copy_(self.ranks.gather_rows(served, len(shard.parameter)))
            else:
                shard.parameter.copy_(served)
            if bits or shard.bits:
                round_inputs_of(shard.module, bool(bits), activation_bits(bits))
            shard.bits = bits
            if take and shard.learns:
                take(shard, rounded)
            self.report_progress()

    @torch.no_grad()
    def resident(self) -> Resident:
        parameters = (shard.parameter for shard in self.shards)
        return Resident([values.to_local() if isinstance(values, DTensor) else values for values in parameters])

    def prepare_images(self, images: Inputs) -> Inputs:
        row_images = self._scorer.row_images
        if row_images and self._freezes_vision:
            return row_images.encode(images, self.device.place)
        return {name: values.to(HOST) for name, values in images.items()}

    def scores(self, batch: MicroBatch, temperature: float, images: Inputs | None = None) -> torch.Tensor:
        """Two rows: the sampled tokens' log-probs, and the entropies there."""
        scores: torch.Tensor = self._scorer(batch, temperature, images or {})
        if isinstance(self._scorer, FSDPModule) and not scores.requires_grad:
            self._scorer.reshard()  # the root stays whole for a backward pass, and would miss the next refresh
        return scores

    @torch.no_grad()
    def logprobs(self, batch: MicroBatch, temperature: float) -> TokenScores:
        return TokenScores(*self.scores(batch, temperature))
