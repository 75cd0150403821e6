"""Makes a kernel of each stretch when it is first needed, and takes that kernel if it passes a trial on this node."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from yeto.modeling.devices import Device
from yeto.modeling.kernels.stretches import Function, Stretch, Tensors
from yeto.modeling.kernels.verdicts import Candidate, choose

log = logging.getLogger(__name__)
_TOLERANCE = {torch.bfloat16: 0.02, torch.float32: 0.002}
"""A value on the edge between two codes may be rounded to either. A wrong formula gives over 0.05."""
_CARD_TRIAL_ELEMENTS = 1 << 25
"""Enough that the time is the card's, and not that of launching kernels."""
_HOST_TRIAL_ELEMENTS = 1 << 17
_FEWEST_TRIAL_ROWS = 19
_COMPILER_OPTIONS = {
    # Round wherever plain operators would, and divide exactly, so that codes and log-probs stay the plain path's.
    "emulate_precision_casts": True,
    "emulate_divison_rounding": True,  # torch's spelling up to 2.10
    "eager_numerics.division_rounding": True,
    # Compute a value again, and never park it in memory.
    "realize_reads_threshold": 64,
    "realize_acc_reads_threshold": 64,
    "realize_opcount_threshold": 256,
    "force_pointwise_cat": True,
    "compile_threads": 1,  # or every rank would start a pool of processes
}


def compiler_options() -> dict[str, Any]:
    """The options that this version of torch knows."""
    import torch._inductor

    known = torch._inductor.list_options()
    return {name: value for name, value in _COMPILER_OPTIONS.items() if name in known}


def with_contiguous_results(function: Function) -> Function:
    def kernel(*inputs: torch.Tensor) -> Tensors:
        return tuple(output.contiguous() for output in function(*inputs))

    # The compiler keeps its results by code object, and gives up after eight.
    kernel.__code__ = kernel.__code__.replace()
    return kernel


def compiled(stretch: Stretch, **how: Any) -> Function:
    """One compilation serves every number of rows. torch keeps it on disk, for the next process."""
    how = how or {"options": compiler_options()}
    kernel: Function = torch.compile(with_contiguous_results(stretch.function), fullgraph=True, dynamic=False, **how)

    def run(*inputs: torch.Tensor) -> Tensors:
        for rows in inputs[: len(inputs) - stretch.weights]:
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        if stretch.width_varies:
            torch._dynamo.maybe_mark_dynamic(inputs[0], inputs[0].dim() - 1)
        return kernel(*inputs)

    return run


def signature(stretch: Stretch, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """What a kernel is made for: everything of its inputs but the lengths that vary."""
    rows = len(inputs) - stretch.weights
    shapes = [values.shape[1:] if number < rows else values.shape for number, values in enumerate(inputs)]
    if stretch.width_varies:
        shapes[0] = shapes[0][:-1]
    return stretch, *shapes, *(values.dtype for values in inputs)


def trial_inputs(stretch: Stretch, like: Sequence[torch.Tensor], elements: int, place: torch.device) -> Tensors:
    """Random inputs with the signature of `like`, and about `elements` in the largest. Integers are rows' numbers."""
    with_rows = like[: len(like) - stretch.weights]
    fewest = min(map(len, with_rows))
    multiples = [len(values) // fewest for values in with_rows]
    rows = max(_FEWEST_TRIAL_ROWS, elements * fewest // max(values.numel() for values in with_rows))
    shapes = [(rows * multiple, *values.shape[1:]) for multiple, values in zip(multiples, with_rows, strict=True)]
    shapes += [tuple(values.shape) for values in like[len(with_rows) :]]
    randomness = torch.Generator(place).manual_seed(0)

    def draw(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.randn(shape, generator=randomness, device=place, dtype=dtype)
        numbers = torch.randperm(math.prod(shape), generator=randomness, device=place) % (rows * max(multiples))
        return numbers.to(dtype).view(shape).detach()

    return tuple(draw(shape, values.dtype) for shape, values in zip(shapes, like, strict=True))


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


class NodeFuser:
    """A stretch whose kernel is wrong, slower or missing runs as plain operators, and keeps just as little memory."""

    def __init__(self, device: Device, vendor: str, report: dict[str, str], *, must_be_quicker: bool) -> None:
        """`vendor` is torch's name for the device. Each verdict is added to `report`."""
        self.compiles = vendor != "npu"
        self._device = device
        self._report = report
        self._must_be_quicker = must_be_quicker
        self._kernels: dict[tuple[Any, ...], Function] = {}

    @torch.no_grad()
    def run(self, stretch: Stretch, *inputs: torch.Tensor) -> Tensors:
        inputs = tuple(values.contiguous().view(values.shape).detach() for values in inputs)
        if min(len(rows) for rows in inputs[: len(inputs) - stretch.weights]) < 2:  # they would be compiled apart
            kernel = with_contiguous_results(stretch.function)
        else:
            key = signature(stretch, inputs)
            if key not in self._kernels:
                self._kernels[key] = self._choose(stretch, inputs)
            kernel = self._kernels[key]
        return tuple(output.detach() for output in kernel(*inputs))

    def _candidates(self, stretch: Stretch) -> dict[str, Callable[[], Function]]:
        if self.compiles:
            return {"torch.compile": lambda: compiled(stretch)}
        operator = stretch.ascend
        return {"torch_npu": lambda: with_contiguous_results(operator)} if operator else {}

    def _choose(self, stretch: Stretch, like: Tensors) -> Function:
        plain = with_contiguous_results(stretch.function)
        makers = self._candidates(stretch)
        if not makers:
            return plain
        elements = _HOST_TRIAL_ELEMENTS if self._device.is_host else _CARD_TRIAL_ELEMENTS
        inputs = trial_inputs(stretch, like, elements, self._device.place)
        expected = plain(*inputs)
        kernels: dict[str, Function] = {}

        def candidate(name: str) -> Candidate:
            def error() -> float:
                kernels[name] = makers[name]()
                errors = map(_relative_error, kernels[name](*inputs), expected)
                return torch.tensor(list(errors)).max().item()  # unlike Python's, it keeps a NaN

            return Candidate(name, error, lambda: self._device.seconds(lambda: kernels[name](*inputs)))

        def plain_seconds() -> float:
            return self._device.seconds(lambda: plain(*inputs))

        tolerance = 0 if stretch.is_exact else _TOLERANCE[self._device.compute_dtype]
        taken, verdict = choose(map(candidate, makers), tolerance, plain_seconds if self._must_be_quicker else None)
        widest = max(like, key=torch.Tensor.numel)
        operation = f"{stretch.name} [{' x '.join(map(str, widest.shape[1:]))}]"
        self._report[operation] = verdict
        if os.environ.get("LOCAL_RANK", "0") == "0":
            log.info("kernel for %s: %s", operation, verdict)
        return kernels[taken] if taken else plain
