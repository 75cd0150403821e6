"""The model under training.

The optimizer owns FP32 masters, and the model holds them rounded. So the gradient of one is the straight-through
gradient of the other.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from yeto.config.job import Job
from yeto.errors import BadInput
from yeto.exchange.releases.blocks import BlockLayout
from yeto.modeling.arrays import torch_dtype
from yeto.modeling.devices import HOST
from yeto.modeling.experts import is_experts
from yeto.modeling.parking import Resident
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.base import ParameterRows, TokenScores, WeightExporter
from yeto.trainer.backends.fsdp2.lora import LoraWeight
from yeto.trainer.backends.fsdp2.model import Shard, ShardedModel
from yeto.trainer.backends.fsdp2.snapshot import Snapshotter
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks

_UPDATE_ELEMENTS = 1 << 26


def _move_gradient(shard: Shard, parameter: torch.Tensor) -> None:
    """With no other rank to wait for, a gradient goes to its master at once, and frees its memory."""
    assert parameter.grad is not None
    shard.add_gradient(parameter.grad)
    parameter.grad = None


class Policy(ShardedModel):
    def __init__(
        self,
        source: Source,
        grid: Layout | None,
        job: Job,
        ranks: Ranks,
        *,
        report_progress: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(source, job, ranks, report_progress=report_progress)
        self.settings = job.optimizer
        self.grid = self.grid_of(grid)
        self.updates = 0
        self.before_update: Callable[[], object] = lambda: None
        """Whatever still reads the masters finishes here."""
        offloaded = job.trainer.offload in ("optimizer", "full")
        place = HOST if offloaded else self.device.place
        self._optimized = [rows for shard in self.trained for rows in self._masters_for(shard, job, place)]
        self._masters = [master for _, master in self._optimized]
        for shard in self.trained:
            if ranks.world == 1 and shard.is_replicated:
                shard.parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, shard))
        self._fused = offloaded or self.kernels.fused_adam
        self._optimizer = torch.optim.AdamW(
            [master for master in self._masters if master.numel()] or [torch.zeros(1)],
            betas=job.optimizer.betas,
            weight_decay=job.optimizer.weight_decay,
            fused=self._fused,
        )
        for master in self._masters:
            master.grad = torch.zeros_like(master)
            if master.numel():
                self._optimizer.state[master] = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
        self.set_updates(0)

    def _masters_for(self, shard: Shard, job: Job, place: torch.device) -> Sequence[tuple[ParameterRows, torch.Tensor]]:
        """Give a shard what the optimizer updates for it: its own values, or LoRA's factors."""
        if not job.lora:
            shard.master = shard.read(place)
            return [(shard, shard.master)]
        if not isinstance(shard.module, torch.nn.Linear) and not is_experts(shard.module):
            raise BadInput(f"{shard.name} is no linear's matrix, and cannot have LoRA. Name others in lora.targets.")
        base = shard.read(place).to(torch_dtype(shard.binding.weights[0].dtype))
        shard.lora = LoraWeight(shard.name, shard.shape, shard.rows, base, job.lora, self.ranks, job.seed)
        return shard.lora.factors

    def set_updates(self, updates: int) -> None:
        """Adam's count, which a skipped step does not raise."""
        self.updates = updates
        for master, state in self._optimizer.state.items():
            state["step"] = torch.tensor(float(updates), device=master.device if self._fused else HOST)

    def state(self) -> Iterator[tuple[str, ParameterRows, torch.Tensor]]:
        """This rank's rows of everything that a checkpoint holds."""
        for shard, master in self._optimized:
            if master.numel():
                yield shard.name, shard, master
                for name in ("exp_avg", "exp_avg_sq"):
                    yield f"{shard.name}:{name}", shard, self._optimizer.state[master][name]

    def resident(self) -> Resident:
        of_lora = [tensor for shard in self.trained if shard.lora for tensor in shard.lora.working_tensors]
        return Resident(
            weights=[*super().resident().weights, *of_lora],
            state=[tensor for _, _, tensor in self.state()],
            zeros=[master.grad for master in self._masters if master.grad is not None],
        )

    def backward(self, loss: torch.Tensor) -> None:
        """Add this pass's gradient to the masters', in FP32. A replicated parameter keeps it until the step."""
        (loss * self.ranks.world).backward()  # FSDP averages over the ranks, and we want the sum
        for shard in self.trained:
            gradient = shard.parameter.grad
            if isinstance(gradient, DTensor):
                # Experts were averaged over their holders only, each of which had a whole group's tokens.
                weight = 1 / self.ranks.experts if shard.of_experts else 1
                shard.add_gradient(gradient.to_local(), weight)
                shard.parameter.grad = None

    def _reduce_replicated_gradients(self) -> None:
        """In one collective for the whole step."""
        shards = [shard for shard in self.trained if shard.is_replicated]
        if not shards or self.ranks.world == 1:
            return
        gradients = []
        for shard in shards:
            gradient = shard.parameter.grad
            gradients.append(torch.zeros_like(shard.parameter) if gradient is None else gradient)
            shard.parameter.grad = None
        summed = self.ranks.total(torch.cat([gradient.flatten().float() for gradient in gradients]))
        for shard, flat in zip(shards, summed.split([gradient.numel() for gradient in gradients]), strict=True):
            own = flat.view(shard.parameter.shape)[shard.rows.start : shard.rows.stop]
            shard.add_gradient(own, 1 / self.ranks.world)

    def forward_backward(
        self, batches: Sequence[MicroBatch], temperature: float, loss: Callable[[int, TokenScores], torch.Tensor]
    ) -> None:
        for index, batch in enumerate(batches):
            scores = TokenScores(*self.scores(batch, temperature))
            self.backward(loss(index, scores))

    def sync_weights(self) -> None:
        self.refresh(self.grid)

    def exporter(self, layout: Layout) -> WeightExporter:
        return Snapshotter(self, BlockLayout(layout), self.grid_of(layout))

    def optimizer_step(self, lr: float) -> float:
        """Clip and apply the gradient, and return its norm. One that is not finite changes nothing."""
        self._reduce_replicated_gradients()
        for shard in self.trained:
            if shard.lora:
                shard.lora.reduce_gradient()
        gradients = [master.grad for master in self._masters if master.grad is not None]
        squares = torch.stack([torch.dot(gradient.view(-1), gradient.view(-1)) for gradient in gradients]).sum()
        norm = math.sqrt(self.ranks.total(squares).item() / self.ranks.copies)
        if math.isfinite(norm):
            if norm > self.settings.grad_clip:
                for gradient in gradients:
                    gradient *= self.settings.grad_clip / (norm + 1e-6)
            self.before_update()
            self._update(lr)
            self.updates += 1
        self._optimizer.zero_grad(set_to_none=False)
        return norm

    def _update(self, lr: float) -> None:
        """In portions, each a sign of life. They also bound what an unfused Adam allocates."""
        group = self._optimizer.param_groups[0]
        group["lr"] = lr
        masters = group["params"]
        portions = defaultdict(list)
        elements = 0
        for master in masters:
            elements += master.numel()
            portions[elements // _UPDATE_ELEMENTS].append(master)
        for portion in portions.values():
            group["params"] = portion
            self._optimizer.step()
            self.report_progress()
        group["params"] = masters
