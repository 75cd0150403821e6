"""The vendors' kernels as shapes: what each returns, keeps, allocates and computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from yeto.modeling.attention.rows import Boundaries
from yeto.modeling.kernels import Kernels
from yeto.modeling.kernels.delta_rule import DeltaInputs
from yeto.modeling.kernels.grouped import torch_grouped_product
from yeto.modeling.kernels.sparse import SelectedKeys, plain_sparse_attention
from yeto.trainer.rehearsal.meter import Meter
from yeto.trainer.rehearsal.stretches import RehearsedFuser

_ATTENTION_WORKSPACE = 2
_DELTA_RULE_WORKSPACE = 12
"""In sizes of the output, during the backward pass. They are estimates from the buffers in the kernels' source."""


class _Cost(NamedTuple):
    name: str
    flops: int
    """Of the forward pass. The backward pass takes two and a half times as many."""
    workspace: int
    output_shape: Sequence[int]
    keeps_output: bool = True


class _Kernel(torch.autograd.Function):
    """A kernel that keeps its inputs, and reads each once in each direction."""

    @staticmethod
    def forward(ctx: Any, meter: Meter, cost: _Cost, *inputs: torch.Tensor) -> torch.Tensor:
        output = inputs[0].new_empty(cost.output_shape)
        ctx.save_for_backward(*inputs, *([output] if cost.keeps_output else []))
        ctx.input_count = len(inputs)
        ctx.meter = meter
        ctx.cost = cost
        meter.count_kernel(cost.name, cost.flops, [*inputs, output])
        return output

    @staticmethod
    def backward(ctx: Any, *by_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kept = ctx.saved_tensors
        inputs = kept[: ctx.input_count]
        scratch = by_output[0].new_empty(ctx.cost.workspace, *ctx.cost.output_shape)
        gradients = [values.new_empty(values.shape) if values.is_floating_point() else None for values in inputs]
        written = [gradient for gradient in gradients if gradient is not None]
        ctx.meter.count_kernel(ctx.cost.name, ctx.cost.flops * 5 // 2, [*by_output, *kept, *written])
        del scratch
        return None, None, *gradients


def rehearsed_kernels(meter: Meter, *, is_fused: bool, compiles: bool) -> Kernels:
    def call(cost: _Cost, *inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _Kernel.apply(meter, cost, *inputs)  # type: ignore[no-untyped-call]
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
        flops = 4 * pairs * query.shape[1] * query.shape[2]
        return call(_Cost("attention", flops, _ATTENTION_WORKSPACE, query.shape), query, key, value)

    def sparse_attention(
        queries: torch.Tensor, latents: torch.Tensor, selected: SelectedKeys, scale: float, value_size: int
    ) -> torch.Tensor:
        flops = 2 * selected.tokens.numel() * queries.shape[1] * (queries.shape[2] + value_size)
        return call(_Cost("sparse attention", flops, 1, (*queries.shape[:2], value_size)), queries, latents, *selected)

    def convolution(values: torch.Tensor, weight: torch.Tensor, boundaries: Boundaries) -> torch.Tensor:
        return call(
            _Cost("convolution", 2 * len(values) * weight.numel(), 0, values.shape, keeps_output=False), values, weight
        )

    def delta_rule(
        inputs: DeltaInputs, boundaries: Boundaries, first_states: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _, heads, key_size = inputs.key.shape
        others = [inputs.query, inputs.key, inputs.log_decay, inputs.beta]
        if first_states is not None:
            others.append(first_states)
        cost = _Cost("delta rule", 6 * inputs.value.numel() * key_size, _DELTA_RULE_WORKSPACE, inputs.value.shape)
        output = call(cost, inputs.value, *others)
        return output, inputs.log_decay.new_empty(len(boundaries.lengths), heads, key_size, output.shape[-1])

    sparse = sparse_attention if is_fused and compiles else plain_sparse_attention
    fuser = RehearsedFuser(meter, compiles) if is_fused else None
    return Kernels(attention, torch_grouped_product, convolution, delta_rule, sparse, fused_adam=True, fuser=fuser)
