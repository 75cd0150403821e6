"""The model under training, with FSDP2."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.distributed.tensor import DTensor

from yeto.algorithms.objectives.base import TokenScores
from yeto.config.job import Job
from yeto.modeling.structure.parts import decoder_layers
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.fsdp2.model import ShardedModel
from yeto.trainer.backends.masters import TrainedWeights
from yeto.trainer.backends.shards import Shard
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks


class Policy(ShardedModel, TrainedWeights):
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
        self._start_optimizer(grid, job)
        for shard in self.trained:
            if not isinstance(shard.parameter, DTensor) and (ranks.world == 1 or shard.of_experts):
                shard.parameter.register_post_accumulate_grad_hook(functools.partial(self._move_gradient, shard))
        has_room = job.trainer.sums_gradients_on_card(len(decoder_layers(self.model)))
        self._sums_on_card = has_room and not job.lora
        self._sums: dict[str, torch.Tensor] = {}

    def _move_gradient(self, shard: Shard, parameter: torch.Tensor) -> None:
        """With no other rank to wait for, a gradient is added at once, and frees its memory."""
        assert parameter.grad is not None
        self._add_gradient(shard, parameter.grad, 1 / self.ranks.world)  # `backward` multiplied by it
        parameter.grad = None

    def _add_gradient(self, shard: Shard, gradient: torch.Tensor, weight: float) -> None:
        if shard.name in self._sums:
            self._sums[shard.name].add_(gradient, alpha=weight)
        else:
            shard.add_gradient(gradient, weight)

    def _start_sums(self) -> None:
        """Make the FP32 sums of gradients. They last for one update, so a colocated trainer need not park them."""
        if self._sums_on_card and not self._sums:
            shapes = {shard.name: (len(shard.rows), *shard.parameter.shape[1:]) for shard in self.trained}
            self._sums = {name: torch.zeros(shape, device=self.device.place) for name, shape in shapes.items()}

    def backward(self, loss: torch.Tensor) -> None:
        """Add this pass's gradient to the masters', in FP32. A replicated parameter keeps it until the step."""
        (loss * self.ranks.world).backward()  # FSDP averages over the ranks, and we want the sum
        for shard in self.trained:
            gradient = shard.parameter.grad
            if isinstance(gradient, DTensor):
                # Experts were averaged over their holders only, each of which had a whole group's tokens.
                weight = 1 / self.ranks.experts if shard.of_experts else 1
                self._add_gradient(shard, gradient.to_local(), weight)
                shard.parameter.grad = None

    def _reduce_gradients(self) -> None:
        for shard in self.trained:
            if shard.name in self._sums:
                shard.add_gradient(self._sums.pop(shard.name))
        self._reduce_replicated_gradients()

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
        self._start_sums()
        for index, batch in enumerate(batches):
            scores = TokenScores(*self.scores(batch, temperature))
            self.backward(loss(index, scores))
