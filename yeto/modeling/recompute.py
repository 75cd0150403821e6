"""Activation checkpointing that repeats the first pass's choices.

A card's rounding may differ from one run of a kernel to the next. If the recomputation then chose another expert, or
other keys, the gradient would belong to a forward pass that never happened.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from yeto.modeling.kept_tensors import keep_recipes

ResultT = TypeVar("ResultT")


class _Tape(threading.local):
    choices: deque[Any] | None = None
    replays = False


_tape = _Tape()


@contextmanager
def _using_tape(choices: deque[Any], replays: bool) -> Iterator[None]:
    outer = (_tape.choices, _tape.replays)
    _tape.choices = choices
    _tape.replays = replays
    try:
        yield
    finally:
        _tape.choices, _tape.replays = outer


def remembered(choose: Callable[[], ResultT]) -> ResultT:
    """Call `choose` without gradients. In a layer's recomputation, return what it gave the first time instead."""
    if _tape.choices is not None and _tape.replays:
        choice: ResultT = _tape.choices.popleft()
        return choice
    with torch.no_grad():
        choice = choose()
    if _tape.choices is not None:
        _tape.choices.append(choice)
    return choice


def recomputed(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Call `function`, and keep only its arguments for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    result: ResultT = checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return result


def recompute_layer(layer: Any) -> None:
    """Make a layer keep only its inputs and its `remembered` choices for the backward pass."""
    forward = layer.forward

    def record_and_replay() -> tuple[Any, Any]:
        choices: deque[Any] = deque()
        return _using_tape(choices, replays=False), _using_tape(choices, replays=True)

    @functools.wraps(forward)
    def checkpointed(*arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **options)
        call = functools.partial(forward, **options)
        return checkpoint(call, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=record_and_replay)

    layer.forward = checkpointed


def choose_what_layers_keep(layers: Sequence[Any], recomputed_layers: int, *, is_fused: bool) -> None:
    """The first layers are recomputed. Their turn comes last, when the others have freed their memory."""
    for number, layer in enumerate(layers):
        if number < recomputed_layers:
            recompute_layer(layer)
        elif is_fused:
            keep_recipes(layer)
