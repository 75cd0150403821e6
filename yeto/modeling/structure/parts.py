"""The parts of a transformers model, found by their classes and their places and not by their names."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from yeto.families import is_vision


def _layer_lists(module: torch.nn.Module, name: str = "") -> Iterator[tuple[str, torch.nn.ModuleList]]:
    """The outermost lists of blocks, apart from a tower's."""
    for child_name, child in module.named_children():
        path = f"{name}{child_name}."
        if is_vision(path):
            continue
        if not isinstance(child, torch.nn.ModuleList):
            yield from _layer_lists(child, path)
        elif len(child) and all(next(block.children(), None) is not None for block in child):
            yield path[:-1], child


def _main_list(model: Any) -> tuple[str, torch.nn.ModuleList]:
    def size(named: tuple[str, torch.nn.ModuleList]) -> int:
        return len(list(named[1].parameters()))

    return max(_layer_lists(model), key=size)


def decoder_layers(model: Any) -> list[Any]:
    """The layers of a model's main stack, in order."""
    return list(_main_list(model)[1])


def _bodies(model: Any) -> list[Any]:
    """The models inside this one that hold its layers, the outermost first."""
    path = _main_list(model)[0].split(".")
    ancestors = [model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]
    models = [module for module in ancestors if isinstance(module, transformers.PreTrainedModel)]
    return models or ancestors[:1]


class _BodyOutput:
    """Whatever else the model asks of its body's output is None."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> torch.Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _BodyFinished(Exception):
    pass


class SplitModel:
    """A model's own forward pass, cut in two after its last layer, so that logits can be made in chunks."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._bodies = _bodies(model)
        self.decoder = self._bodies[-1]
        """The language model, without the tower and the head."""

    def hidden_states(self, **inputs: Any) -> torch.Tensor:
        """[batch, tokens, hidden]. The model's own code prepares the inputs, and is stopped before its head."""
        outputs = []
        open_calls = []

        def enter(body: Any, arguments: Any) -> None:
            open_calls.append(body)

        def leave(body: Any, arguments: Any, output: Any) -> None:
            open_calls.pop()
            if not open_calls:
                outputs.append(output[0])
                raise _BodyFinished

        with contextlib.ExitStack() as hooks, contextlib.suppress(_BodyFinished):
            for body in self._bodies:
                hooks.enter_context(body.register_forward_pre_hook(enter))
                hooks.enter_context(body.register_forward_hook(leave))
            self._model(**inputs)
        hidden: torch.Tensor = outputs[0]
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From [tokens, hidden], with whatever scale, cap or further layers the model's own code applies."""
        output = _BodyOutput(hidden[None])
        for body in self._bodies:
            body.forward = lambda *arguments, **options: output
        try:
            tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
            logits: torch.Tensor = self._model(input_ids=tokens, use_cache=False).logits
        finally:
            for body in self._bodies:
                del body.forward
        return logits.squeeze(0)
