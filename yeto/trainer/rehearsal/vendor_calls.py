"""The vendors' kernels as shapes: what each returns, keeps, allocates and computes."""

from typing import Any

import torch

from yeto.modeling.kernels import Kernels
from yeto.modeling.kernels.delta_rule import DeltaInputs
from yeto.modeling.kernels.grouped import torch_grouped_product
from yeto.modeling.rows import Boundaries
from yeto.trainer.rehearsal.meter import Meter

_ATTENTION_WORKSPACE = 2
_DELTA_RULE_WORKSPACE = 12
"""In sizes of the output, during the backward pass. They are estimates from the buffers in the kernels' source."""


class _Kernel(torch.autograd.Function):
    """It keeps its inputs and its output, which has the shape of its first input."""

    @staticmethod
    def forward(ctx: Any, meter: Meter, flops: int, workspace: int, *inputs: torch.Tensor) -> torch.Tensor:
        output = inputs[0].new_zeros(inputs[0].shape)
        ctx.save_for_backward(output, *inputs)
        ctx.costs = (meter, flops, workspace)
        meter.counts["flops"] += flops
        return output

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output, *inputs = ctx.saved_tensors
        meter, flops, workspace = ctx.costs
        meter.counts["flops"] += flops * 5 // 2
        scratch = output.new_empty(workspace, *output.shape)
        gradients = [values.new_zeros(values.shape) for values in inputs]
        del scratch
        return None, None, None, *gradients


def rehearsed_kernels(meter: Meter) -> Kernels:
    def call(flops: int, workspace: int, *inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _Kernel.apply(meter, flops, workspace, *inputs)  # type: ignore[no-untyped-call]
        return output

    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        queries: Boundaries,
        keys: Boundaries,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        lengths = zip(queries.lengths, keys.lengths, strict=True)
        pairs = sum(asking * min(seen - asking // 2, window or seen) for asking, seen in lengths)
        return call(4 * pairs * query.shape[1] * query.shape[2], _ATTENTION_WORKSPACE, query, key, value)

    def convolution(values: torch.Tensor, weight: torch.Tensor, boundaries: Boundaries) -> torch.Tensor:
        return call(2 * len(values) * weight.numel(), 0, values, weight)

    def delta_rule(
        inputs: DeltaInputs, boundaries: Boundaries, first_states: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _, heads, key_size = inputs.key.shape
        others = [inputs.query, inputs.key, inputs.log_decay, inputs.beta]
        if first_states is not None:
            others.append(first_states)
        output = call(6 * inputs.value.numel() * key_size, _DELTA_RULE_WORKSPACE, inputs.value, *others)
        return output, inputs.log_decay.new_empty(len(boundaries.lengths), heads, key_size, output.shape[-1])

    return Kernels(attention, torch_grouped_product, convolution, delta_rule, fused_adam=True)
