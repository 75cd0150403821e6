"""The usual layer, with a norm before its attention and one before its feed-forward block.

Its residuals are added within those norms' kernels, in both directions.
"""

import functools
import inspect
from typing import Any

import torch

from yeto.modeling.fusion.norms import FusedNorm
from yeto.modeling.fusion.own_forward import Shell, agree, drawn

_NORMS = ("input_layernorm", "post_attention_layernorm")
_ATTENTIONS = ("self_attn", "linear_attn")


def _first(outputs: Any) -> torch.Tensor:
    first: torch.Tensor = outputs[0] if isinstance(outputs, tuple) else outputs
    return first


def _forward(
    layer: Any, attention: str, defaults: dict[str, Any], unused: set[str], *inputs: Any, **options: Any
) -> Any:
    if len(inputs) != 1:
        return type(layer).forward(layer, *inputs, **options)
    passed = defaults | {name: value for name, value in options.items() if name not in unused}
    stream, normed = layer.input_layernorm.forward.beside_stream(inputs[0])
    attended = _first(getattr(layer, attention)(hidden_states=normed, **passed))
    stream, normed = layer.post_attention_layernorm.forward.beside_stream(stream, attended, adds=True)
    return stream + _first(layer.mlp(normed))


def _passed_to_attention(layer: Any, attention: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """What the layer's own code hands its attention, given `options`. None if it is not the usual layer."""
    hidden = drawn(1, 3, 8, seed=0)
    passed: dict[str, Any] = {}

    def attend(hidden_states: torch.Tensor, **others: Any) -> Any:
        passed.update(others)
        return (hidden_states.cos(), None) if attention == "self_attn" else hidden_states.cos()

    def usual() -> torch.Tensor:
        stream = hidden + hidden.sin().cos()
        return stream + stream.atan().exp()

    parts = {_NORMS[0]: torch.sin, attention: attend, _NORMS[1]: torch.atan, "mlp": torch.exp}
    forward = inspect.unwrap(type(layer).forward)  # without transformers' own checkpointing
    return passed if agree(lambda: forward(Shell(layer, parts), hidden, **options), usual) else None


def fuse_residuals(layer: Any) -> None:
    """Call it after the norms are fused."""
    children = dict(layer.named_children())
    attention = next((name for name in _ATTENTIONS if children.keys() == {name, *_NORMS, "mlp"}), None)
    if not attention or not all(isinstance(children[name].forward, FusedNorm) for name in _NORMS):
        return
    _, _, *parameters = inspect.signature(type(layer).forward).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    marks = {name: object() for name in (*(parameter.name for parameter in named), "attend")}
    passed = _passed_to_attention(layer, attention, marks)
    if passed is None or "attend" not in passed or not passed.items() <= marks.items():
        return
    defaults = {each.name: each.default for each in named if each.name in passed and each.default is not each.empty}
    layer.forward = functools.partial(_forward, layer, attention, defaults, marks.keys() - passed.keys())
