"""What a layer keeps for its backward pass when it is not recomputed.

A tensor that one cheap kernel made from other kept tensors, such as a norm's output, is not kept. Its recipe is, and
the backward pass makes it again. That saves a third of a dense layer's memory, and more of a layer with experts.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Kept = Callable[[], torch.Tensor]


class _Scope(threading.local):
    layer_call: object | None = None
    """A recipe holds only within one call of one layer. FSDP frees that layer's weights before the next one runs."""


_scope = _Scope()


class _Recipe:
    def __init__(self, make: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]) -> None:
        self.layer_call = _scope.layer_call
        self._make = make
        self._inputs = [_keep(values) for values in inputs]

    @functools.cached_property
    def outputs(self) -> Sequence[torch.Tensor]:
        """Made once, for all who kept them."""
        with torch.no_grad():
            return self._make(*(kept() for kept in self._inputs))


class _Origin(NamedTuple):
    recipe: _Recipe
    number: int
    version: int


def base_of(values: torch.Tensor) -> Any:
    """The tensor that `values` is a view of, or itself."""
    return values if values._base is None else values._base


def note_recipe(
    outputs: Sequence[torch.Tensor], make: Callable[..., Sequence[torch.Tensor]], *inputs: torch.Tensor
) -> None:
    """Say that `make(*inputs)` gives `outputs` again. They must be no views."""
    if _scope.layer_call is None:
        return
    recipe = _Recipe(make, inputs)
    for number, output in enumerate(outputs):
        output.origin = _Origin(recipe, number, output._version)  # type: ignore[attr-defined]


def _keep(values: torch.Tensor) -> Kept:
    base = base_of(values)
    version = values._version
    origin = getattr(base, "origin", None)
    if (
        origin
        and origin.recipe.layer_call is _scope.layer_call
        and (origin.version, base.dtype) == (version, values.dtype)
    ):
        geometry = (values.shape, values.stride(), values.storage_offset())
        return lambda: origin.recipe.outputs[origin.number].as_strided(*geometry)
    kept = values.detach()

    def unchanged() -> torch.Tensor:
        # Autograd leaves this check to whoever keeps its tensors.
        if kept._version != version:
            raise RuntimeError("The model changed a tensor that its gradient needs. Set `trainer.fused: false`.")
        return kept

    return unchanged


def keep_recipes(layer: Any) -> None:
    """Make a layer keep a recipe in place of each tensor that has one."""
    forward = layer.forward

    @functools.wraps(forward)
    def keeping(*arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **options)
        _scope.layer_call = object()
        try:
            with torch.autograd.graph.saved_tensors_hooks(_keep, lambda kept: kept()):
                return forward(*arguments, **options)
        finally:
            _scope.layer_call = None

    layer.forward = keeping
