"""Stretches: runs of small operators that a card can take as one kernel, which reads and writes each tensor once.

A stretch is a pure function. Its gradient is derived from it, and is a stretch too.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Tensors = tuple[torch.Tensor, ...]
Function = Callable[..., Tensors]


@dataclass(frozen=True, eq=False)
class Stretch:
    """The first dimension of its inputs is their rows, and may have any length."""

    name: str
    function: Function
    weights: int = 0
    """The number of inputs, at the end, that have no rows and a fixed shape."""
    ascend: Function | None = None
    """The same through one of torch_npu's fused operators."""
    unrounded: "Stretch | None" = None
    """The same without its rounding to the grid, which has no gradient."""
    is_exact: bool = False
    """Whether a kernel must give the very same bits."""
    gradients_apart: bool = False
    """Whether the inputs' gradients are sums over different dimensions, so that each needs a kernel of its own."""
    width_varies: bool = False
    """Whether the last dimension of the first input may have any length too."""

    def then(self, name: str, extend: Callable[[Function], Function], **changes: Any) -> "Stretch":
        """A longer stretch. `extend` makes its function from this one's."""
        return Stretch(name, extend(self.function), self.weights, self.ascend and extend(self.ascend), **changes)


class Fuser(Protocol):
    """Runs stretches, without autograd. The results are contiguous."""

    @property
    def compiles(self) -> bool: ...

    def run(self, stretch: Stretch, *inputs: torch.Tensor) -> Tensors: ...


def _derived(function: Function, given: tuple[int, ...], wanted: tuple[int, ...]) -> Function:
    def gradient(*tensors: torch.Tensor) -> Tensors:
        output_gradients = tensors[: len(given)]
        inputs = tensors[len(given) :]

        def of_wanted(*varied: torch.Tensor) -> Tensors:
            arguments = list(inputs)
            for number, values in zip(wanted, varied, strict=True):
                arguments[number] = values
            outputs = function(*arguments)
            return tuple(outputs[number] for number in given)

        if torch.compiler.is_compiling():  # the compiler cannot follow autograd.grad
            pull_back = torch.func.vjp(of_wanted, *(inputs[number] for number in wanted))[1]
            return tuple(pull_back(output_gradients))
        with torch.enable_grad():
            leaves = [inputs[number].detach().requires_grad_() for number in wanted]
            pairs = zip(of_wanted(*leaves), output_gradients, strict=True)
            outputs, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            return torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)

    return gradient


@functools.cache
def gradient_of(stretch: Stretch, given: tuple[int, ...], wanted: tuple[int, ...], label: str = "") -> Stretch:
    """From the gradients of the outputs `given`, and then all inputs, to the gradients of the inputs `wanted`."""
    return stretch.then(f"{stretch.name}, gradient{label}", lambda function: _derived(function, given, wanted))


def input_gradients(
    fuser: Fuser,
    stretch: Stretch,
    inputs: Sequence[torch.Tensor],
    output_gradients: Sequence[torch.Tensor | None],
    needed: Sequence[bool],
) -> list[torch.Tensor | None]:
    """A gradient for each input that is `needed`. They are computed from the inputs alone."""
    given = {number: gradient for number, gradient in enumerate(output_gradients) if gradient is not None}
    wanted = [number for number, is_needed in enumerate(needed) if is_needed and given]
    groups: dict[str, list[int]] = {}
    for number in wanted:
        label = ""
        if fuser.compiles and stretch.gradients_apart:
            label = f" of input {number}"
        elif fuser.compiles and number >= len(inputs) - stretch.weights:  # a sum over the rows, and not along them
            label = " of the weights"
        groups.setdefault(label, []).append(number)

    found: dict[int, torch.Tensor] = {}
    for label, group in groups.items():
        derived = gradient_of(stretch.unrounded or stretch, tuple(given), tuple(group), label)
        found.update(zip(group, fuser.run(derived, *given.values(), *inputs), strict=True))
    return [found.get(number) for number in range(len(inputs))]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fuser: Fuser, stretch: Stretch, *inputs: torch.Tensor) -> Tensors:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.fuser = fuser
        ctx.stretch = stretch
        return fuser.run(stretch, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        return None, None, *input_gradients(ctx.fuser, ctx.stretch, ctx.saved_tensors, gradients, needed)


def fused(fuser: Fuser | None, stretch: Stretch, *inputs: torch.Tensor) -> Tensors:
    """Run a stretch under autograd, which keeps only its inputs. Without a fuser it runs as plain operators."""
    if fuser is None:
        return stretch.function(*inputs)
    outputs: Tensors = _Fused.apply(fuser, stretch, *inputs)  # type: ignore[no-untyped-call]
    return outputs
