"""The model under training, in pipeline stages. Gradients add up in FP32, and travel once for each update."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from yeto.algorithms.objectives.base import TokenScores
from yeto.config.job import Job
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.masters import TrainedWeights
from yeto.trainer.backends.megatron.model import Loss, PipelinedModel
from yeto.trainer.backends.megatron.slots import Slot
from yeto.trainer.backends.shards import Grid, Rounded, Shard
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks


class PipelinedPolicy(PipelinedModel, TrainedWeights):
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
        self._reduced_dtype = torch.float32 if job.trainer.reduce_dtype == "fp32" else self.device.compute_dtype
        self._sums: dict[str, torch.Tensor] = {}
        """Of the gradients since the last update, for all the rows that this rank computes with."""
        parts: dict[torch.Tensor, list[tuple[Shard, Slot]]] = defaultdict(list)
        for shard in self.trained:
            for slot in self._stage.slots[shard.name]:
                parts[slot.parameter].append((shard, slot))
        for parameter, own_parts in parts.items():
            parameter.register_post_accumulate_grad_hook(functools.partial(self._move_gradient, own_parts))

        self._tied = self._tied_table()
        if ranks.stage:
            self.trained = [shard for shard in self.trained if shard is not self._tied]
        own_names = {shard.name for shard in self.trained}
        self.trained_elsewhere = [
            self._bindings[name]
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and name not in own_names
        ]
        self._start_optimizer(grid, job)

    def _tied_table(self) -> Shard | None:
        """An embedding that is also the head. The first stage trains it, and the last has a copy."""
        table = self.model.get_input_embeddings().weight
        if self.ranks.stages == 1 or table is not self.model.get_output_embeddings().weight:
            return None
        return next((shard for shard in self.trained if shard.parameter is table), None)

    def _sum_of(self, shard: Shard) -> torch.Tensor:
        """Rows that no other rank computes with need no sum beside their master's."""
        is_alone = self.ranks.holders(of_experts=shard.of_experts) == 1
        if is_alone and shard.master is not None and shard.master.device == self.device.place:
            assert shard.master.grad is not None
            return shard.master.grad
        if shard.name not in self._sums:
            shape = (self._held_rows(shard), *shard.parameter.shape[1:])
            self._sums[shard.name] = torch.zeros(shape, dtype=torch.float32, device=self.device.place)
        return self._sums[shard.name]

    def _move_gradient(self, parts: list[tuple[Shard, Slot]], parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        for shard, slot in parts:
            gradient = slot.select(parameter.grad)
            self._sum_of(shard)[slot.rows].view(gradient.shape).add_(gradient)
        parameter.grad = None

    def forward_backward(self, batches: Sequence[MicroBatch], temperature: float, loss: Loss) -> None:
        if not batches:
            return
        all_scores = self._on_every_stage(batches, self._schedule(batches, temperature, loss))
        if self._stage.head is None:  # for the metrics, which every rank must have
            for index, scores in enumerate(all_scores):
                loss(index, TokenScores(*(values.detach().requires_grad_() for values in scores)))

    def _reduce_gradients(self) -> None:
        if self._tied:
            dist.all_reduce(self._sum_of(self._tied), group=self._groups.get_embedding_group())
        for shard in self.trained:
            self._sum_of(shard)  # a rank that has no gradient must still take part
            gradient = self._sums.pop(shard.name, None)
            if gradient is not None:
                own = self.ranks.reduce_rows(gradient.to(self._reduced_dtype), of_experts=shard.of_experts)
                shard.add_gradient(own[: len(shard.rows)])
            self.report_progress()
        self._sums.clear()

    @torch.no_grad()
    def refresh(self, grid: Grid, take: Callable[[Shard, Rounded], None] | None = None) -> None:
        super().refresh(grid, take)
        if self._tied:
            first = self._groups.get_pipeline_model_parallel_first_rank()
            dist.broadcast(self._tied.parameter, first, group=self._groups.get_embedding_group())
