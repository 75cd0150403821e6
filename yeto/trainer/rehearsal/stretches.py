"""Fused stretches as shapes. Each counts as one kernel, which reads the inputs that it uses and writes its outputs."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from yeto.modeling.kernels.stretches import Stretch, Tensors
from yeto.trainer.rehearsal.meter import Meter


class _Shapes(NamedTuple):
    outputs: list[torch.Tensor | int]
    """A tensor on the meta device, or the number of an input that passes through."""
    used: list[bool]
    """For each input, whether the kernel reads it."""


def _traced(stretch: Stretch, inputs: Tensors) -> _Shapes:
    with _disable_current_modes():
        shells = [torch.empty(values.shape, dtype=values.dtype, device="meta") for values in inputs]
        graph = make_fx(lambda *shells: stretch.function(*shells))(*shells).graph
        graph.eliminate_dead_code()
        numbers = {id(shell): number for number, shell in enumerate(shells)}
        outputs = [numbers.get(id(output), output) for output in stretch.function(*shells)]
    return _Shapes(outputs, [bool(node.users) for node in graph.find_nodes(op="placeholder")])


@dataclasses.dataclass(eq=False)
class RehearsedFuser:
    """Where there is no compiler, it counts plain operators. Whether torch_npu's own serve shows only on a card."""

    meter: Meter
    compiles: bool
    _shapes: dict[Any, _Shapes] = dataclasses.field(default_factory=dict)

    @torch.no_grad()
    def run(self, stretch: Stretch, *inputs: torch.Tensor) -> Tensors:
        inputs = tuple(values.contiguous().detach() for values in inputs)
        if not self.compiles:
            return tuple(output.contiguous().detach() for output in stretch.function(*inputs))
        key = (stretch, *((values.shape, values.dtype) for values in inputs))
        if key not in self._shapes:
            self._shapes[key] = _traced(stretch, inputs)
        shapes = self._shapes[key]

        made = {
            number: inputs[0].new_empty(shell.shape, dtype=shell.dtype)
            for number, shell in enumerate(shapes.outputs)
            if isinstance(shell, torch.Tensor)
        }
        read = [values for values, is_used in zip(inputs, shapes.used, strict=True) if is_used]
        self.meter.count_kernel(stretch.name, 0, [*read, *made.values()])
        return tuple(
            inputs[shell] if isinstance(shell, int) else made[number] for number, shell in enumerate(shapes.outputs)
        )
