"""The model under training.

The optimizer owns FP32 masters. The sharded model holds what a sampler would serve: each master rounded to its stored
dtype and, where the release is quantized, put on the grid. So the gradient of one is the straight-through gradient of
the other.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from yeto.config.job import Optimizer
from yeto.modeling.arrays import torch_dtype
from yeto.modeling.building import Binding, bind, build_empty, owner_of
from yeto.modeling.devices import Device
from yeto.modeling.grid import dequantize, quantize_rows, round_inputs_of
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.batching import MicroBatch
from yeto.trainer.sharding import rows_per_rank, shard_by_layer


@dataclass
class Shard:
    """This rank's rows of one parameter."""

    parameter: DTensor
    master: torch.Tensor
    binding: Binding
    bits: int | None


@dataclass
class Rounded:
    """A shard's master as it is stored, for the length of one refresh. The forward pass and every release share it."""

    values: torch.Tensor
    _grids: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def on_grid(self, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
        if bits not in self._grids:
            self._grids[bits] = quantize_rows(self.values, bits)
        return self._grids[bits]


class Policy:
    def __init__(self, source: Source, grid: Layout | None, settings: Optimizer, device: Device) -> None:
        self.device, self.settings = device, settings
        self.model = build_empty(source.config, device.compute_dtype, packed=True)
        bindings = bind(self.model, source.weights)
        outputs = [output for output in grid.outputs if output.holds == "codes"] if grid else []
        widths = {name: output.bits for output in outputs for name in (output.weight.name, output.weight.stored.name)}
        bits = {
            name: widths.get(each.weights[0].name, widths.get(each.weights[0].stored.name))
            for name, each in bindings.items()
        }
        for module in {owner_of(self.model, name) for name, width in bits.items() if width}:
            round_inputs_of(module)
        shard_by_layer(self.model, device)
        self.shards = [
            self._load(parameter, bindings[name], bits[name]) for name, parameter in self.model.named_parameters()
        ]
        for name, buffer in self.model.named_buffers():
            if name in bindings:
                bindings[name].read_into(buffer)
        self.optimizer = torch.optim.AdamW(
            [shard.master for shard in self.shards if shard.master.numel()],
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=device.has_fused_adam,
        )

    def _load(self, parameter: DTensor, binding: Binding, bits: int | None) -> Shard:
        master = torch.empty(parameter.to_local().shape, dtype=torch.float32, device=self.device.place)
        binding.read_into(master, dist.get_rank() * rows_per_rank(len(parameter)) * math.prod(parameter.shape[1:]))
        master.grad = torch.zeros_like(master)
        return Shard(parameter, master, binding, bits)

    @torch.no_grad()
    def refresh(self, shard: Shard) -> Rounded:
        """Bring the model's shard up to date with its master."""
        rounded = Rounded(shard.master.to(torch_dtype(shard.binding.weights[0].dtype)))
        served = dequantize(*rounded.on_grid(shard.bits), self.device.compute_dtype) if shard.bits else rounded.values
        shard.parameter.to_local().copy_(served)
        return rounded

    def logprobs(self, batch: MicroBatch, temperature: float) -> torch.Tensor:
        """Of the answers' tokens. No other position gets logits."""
        logits = (
            self.model(
                input_ids=batch.inputs,
                position_ids=batch.row.positions,
                logits_to_keep=batch.predictors,
                use_cache=False,
                attend=batch.row,
            )
            .logits[0]
            .float()
        )
        return -torch.nn.functional.cross_entropy(
            logits if temperature == 1 else logits / temperature, batch.targets, reduction="none"
        )

    def backward(self, loss: torch.Tensor) -> None:
        """Add this micro-batch's gradient to the masters', in FP32."""
        (loss * dist.get_world_size()).backward()  # FSDP averages over the ranks, and we want the sum
        for shard in self.shards:
            if isinstance(gradient := shard.parameter.grad, DTensor) and shard.master.grad is not None:
                shard.master.grad += gradient.to_local()
                shard.parameter.grad = None

    def step(self, lr: float) -> float:
        """Clip and apply the gradient, and return its norm. One that is not finite changes nothing."""
        gradients = [shard.master.grad for shard in self.shards if shard.master.grad is not None]
        squares = torch.stack([torch.dot(gradient.view(-1), gradient.view(-1)) for gradient in gradients]).sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if math.isfinite(norm):
            if norm > self.settings.grad_clip:
                for gradient in gradients:
                    gradient *= self.settings.grad_clip / (norm + 1e-6)
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return norm
