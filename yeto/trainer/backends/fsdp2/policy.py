"""The model under training.

The optimizer owns FP32 masters, and the model holds them rounded. So the gradient of one is the straight-through
gradient of the other.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from yeto.config.job import Job
from yeto.exchange.releases.blocks import BlockLayout
from yeto.modeling.devices import HOST
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.base import TokenScores, WeightExporter
from yeto.trainer.backends.fsdp2.model import Shard, ShardedModel
from yeto.trainer.backends.fsdp2.snapshot import Snapshotter
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks


class Policy(ShardedModel):
    def __init__(self, source: Source, grid: Layout | None, job: Job, ranks: Ranks) -> None:
        super().__init__(source, job, ranks)
        self.settings = job.optimizer
        self.grid = self.grid_of(grid)
        self.updates = 0
        self.before_update: Callable[[], object] = lambda: None
        """Whatever still reads the masters finishes here."""
        offloaded = job.trainer.offload in ("optimizer", "full")
        self._masters = [shard.read(HOST if offloaded else self.device.place) for shard in self.trained]
        for shard, master in zip(self.trained, self._masters, strict=True):
            shard.master = master
        self._fused = offloaded or self.device.has_fused_adam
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

    def set_updates(self, updates: int) -> None:
        """Adam's count, which a skipped step does not raise."""
        self.updates = updates
        for master, state in self._optimizer.state.items():
            state["step"] = torch.tensor(float(updates), device=master.device if self._fused else HOST)

    def state(self) -> Iterator[tuple[str, Shard, torch.Tensor]]:
        """This rank's rows of everything that a checkpoint holds."""
        for shard, master in zip(self.trained, self._masters, strict=True):
            if master.numel():
                yield shard.name, shard, master
                for name in ("exp_avg", "exp_avg_sq"):
                    yield f"{shard.name}:{name}", shard, self._optimizer.state[master][name]

    def backward(self, loss: torch.Tensor) -> None:
        """Add this micro-batch's gradient to the masters', in FP32."""
        (loss * self.ranks.world).backward()  # FSDP averages over the ranks, and we want the sum
        for shard, master in zip(self.trained, self._masters, strict=True):
            gradient = shard.parameter.grad
            if isinstance(gradient, DTensor) and master.grad is not None:
                master.grad += gradient.to_local().to(master.device)
                shard.parameter.grad = None

    def forward_backward(
        self, batches: Sequence[MicroBatch], temperature: float, loss: Callable[[int, TokenScores], torch.Tensor]
    ) -> None:
        for index, batch in enumerate(batches):
            scores = TokenScores(*self.scores(batch, temperature, batch.images))
            self.backward(loss(index, scores))

    def sync_weights(self) -> None:
        self.refresh(self.grid)

    def exporter(self, layout: Layout) -> WeightExporter:
        return Snapshotter(self, BlockLayout(layout), self.grid_of(layout))

    def optimizer_step(self, lr: float) -> float:
        """Clip and apply the gradient, and return its norm. One that is not finite changes nothing."""
        gradients = [master.grad for master in self._masters if master.grad is not None]
        squares = torch.stack([torch.dot(gradient.view(-1), gradient.view(-1)) for gradient in gradients]).sum()
        norm = math.sqrt(self.ranks.total(squares).item() / self.ranks.copies)
        if math.isfinite(norm):
            if norm > self.settings.grad_clip:
                for gradient in gradients:
                    gradient *= self.settings.grad_clip / (norm + 1e-6)
            self.before_update()
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
            self.updates += 1
        self._optimizer.zero_grad(set_to_none=False)
        return norm
