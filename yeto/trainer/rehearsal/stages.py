"""One stage of the Megatron back end, alone. Its neighbours are stood in for, and its experts get even shares."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch

from yeto.algorithms.objectives.base import TokenScores
from yeto.trainer.backends.exchange import all_to_all
from yeto.trainer.backends.megatron.model import Loss, PipelinedModel
from yeto.trainer.backends.megatron.policy import PipelinedPolicy
from yeto.trainer.backends.megatron.runtime import Layers
from yeto.trainer.backends.megatron.stage import Stage
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks
from yeto.trainer.rehearsal.models import RehearsedWeights


def _swap(first: Any, second: Any) -> None:
    """torch's own refuses a tensor that has a weak reference, as each has that the fake mode has seen."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def _even_moe(moe: Any, ranks: Ranks, hidden: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
    """The copies and exchanges of Megatron's dispatcher, which would read its sizes from the router's values."""
    tokens = hidden.flatten(0, 1)
    row_count = len(tokens) * moe.config.moe_router_topk
    order = torch.zeros(row_count, dtype=torch.long, device=hidden.device)

    def exchanged(values: torch.Tensor) -> torch.Tensor:
        return all_to_all(values, ranks.expert_group) if ranks.expert_group else values

    all_weights, _is_chosen = moe.router(hidden)
    weights = exchanged(all_weights.flatten().index_select(0, order))
    rows = exchanged(tokens.index_select(0, order)).clone()  # the copy sorts them by expert
    share, rest = divmod(row_count, moe.num_local_experts)
    rows, _bias = moe.experts(rows, share + (np.arange(moe.num_local_experts) < rest), weights)
    rows = exchanged(rows.clone())
    output = torch.zeros_like(tokens).index_add(0, order, rows).view(hidden.shape)
    return output + moe.shared_experts(hidden) if moe.use_shared_expert else output, None


class RehearsedStage(RehearsedWeights, PipelinedModel):
    in_flight: ClassVar[int]
    """The micro-batches that wait for their gradients, once the pipeline is full."""

    def _build_stage(self, numbers: range, layers: Layers) -> Stage:
        type(self).enter_fake_mode()
        with mock.patch("torch.utils.swap_tensors", _swap):
            stage = super()._build_stage(numbers, layers)
        for layer in list[Any](stage.layers):
            if layer.has_experts:
                layer.inner.mlp.forward = functools.partial(_even_moe, layer.inner.mlp, self.ranks)
        return stage

    def _states(self, batch: MicroBatch) -> torch.Tensor:
        """As they come from a neighbour, or their gradient."""
        tokens = -(-batch.inputs.shape[1] // self.ranks.sequence)
        shape = (tokens, 1, self.model.config.hidden_size)
        return torch.empty(shape, dtype=self.device.compute_dtype, device=self.device.place)

    def _forward_alone(self, batch: MicroBatch, temperature: float) -> torch.Tensor:
        self._stage.set_input_tensor([self._states(batch).requires_grad_() if self.ranks.stage else None])
        return self._forward(batch, temperature)

    def _backward_alone(self, batch: MicroBatch, output: torch.Tensor, loss: Loss) -> None:
        if self._stage.head is not None:
            torch.autograd.backward(loss(0, TokenScores(*output)))
        elif output.requires_grad:
            torch.autograd.backward(output, self._states(batch))

    def _schedule(self, batches: Sequence[MicroBatch], temperature: float, loss: Loss | None) -> list[torch.Tensor]:
        """The pipeline fills, and the pass after its first gradient is the one that is counted."""
        [batch] = batches
        if loss is None:
            self._forward_alone(batch, temperature)
            return []
        waiting = deque(self._forward_alone(batch, temperature) for _ in range(self.in_flight))
        self._backward_alone(batch, waiting.popleft(), loss)
        with self.meter.counting("pass"):
            waiting.append(self._forward_alone(batch, temperature))
            self._backward_alone(batch, waiting.popleft(), loss)
            if self.ranks.stages > 1:
                for _direction in ("forward", "backward"):
                    self.meter.count_handover(self._states(batch), self.ranks.stage_size)
        return []

    def _on_every_stage(self, batches: Sequence[MicroBatch], scores: list[torch.Tensor]) -> list[TokenScores]:
        return [TokenScores(*torch.empty(2, len(batch.targets), device=self.device.place)) for batch in batches]


class RehearsedStagePolicy(RehearsedStage, PipelinedPolicy):
    def _reduce_gradients(self) -> None:
        with self.meter.counting("reduction"):
            super()._reduce_gradients()
