"""A tiny random checkpoint of a model's architecture, made and loaded by transformers alone."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from yeto.errors import YetoError
from yeto.model_check.tiny_config import VOCABULARY, Settings, narrowed, with_layers
from yeto.modeling.structure.meta_model import auto_class, parse_config
from yeto.modeling.structure.parts import decoder_layers

_MOST_PARAMETERS = 150_000_000
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}


class NoTinyCopy(YetoError):
    """transformers cannot run the config once it is made small."""


def cause_of(error: BaseException) -> str:
    text = textwrap.shorten(str(error), 160, placeholder=" ...")
    return text if isinstance(error, YetoError) else f"{type(error).__name__}: {text}"


def _built(settings: Settings) -> Any:
    parsed = parse_config(settings)
    return auto_class(parsed).from_config(parsed, dtype=torch.float32, **_PLAIN)


def _kind_of(layer: Any, number: int, settings: Settings, layers: int) -> str:
    text = settings.get("text_config") or settings
    by_layer = [value for value in text.values() if isinstance(value, list) and len(value) == layers]
    own_settings = [values[number] for values in by_layer if values.count(values[number]) > 1]
    classes = [type(module).__name__ for module in layer.modules()]
    shapes = [(name, parameter.shape) for name, parameter in layer.named_parameters()]
    switches = [value for module in layer.modules() for value in vars(module).values() if isinstance(value, bool)]
    return repr((own_settings, classes, shapes, switches))


def _candidates(config: Settings) -> Iterator[Settings]:
    """The fewest layers that hold each kind come first. Some architectures take no other number than their own."""
    narrow = narrowed(json.loads(parse_config(config).to_json_string(use_diff=False)))
    with torch.device("meta"):
        layers = decoder_layers(_built(narrow))
    kinds = [_kind_of(layer, number, narrow, len(layers)) for number, layer in enumerate(layers)]
    needed = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    for depth in (needed, 3 * needed):
        if depth < len(layers):
            yield with_layers(narrow, depth)
    yield narrow


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Fresh weights are often zeros, ones or very small, which would hide a mistake."""
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.shape[-1] > 1:
            parameter.normal_(std=max(parameter.shape[-1], 16) ** -0.5)
        elif parameter.any():  # halved, since sharp attention would magnify the rounding in a deep copy
            parameter.mul_(torch.randn_like(parameter) * 0.1 + 0.5)
        else:
            parameter.normal_(std=0.1)


def _write(settings: Settings, folder: Path) -> None:
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in _built(settings).parameters())
    if parameters > _MOST_PARAMETERS:
        raise NoTinyCopy(f"it would still have {parameters:,} parameters")
    torch.manual_seed(0)
    model = _built(settings).eval()
    _randomize(model)
    with torch.no_grad():
        model(input_ids=torch.randint(VOCABULARY // 2, (1, 3)), use_cache=False)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)


def write_tiny_copy(config: Settings, folder: Path) -> None:
    failures = []
    try:
        for settings in _candidates(config):
            try:
                _write(settings, folder)
                return
            except Exception as error:  # a model's code may raise anything
                failures.append(error)
    except Exception as error:
        failures.append(error)
    raise NoTinyCopy(f"transformers cannot run a tiny copy of it ({cause_of(failures[-1])})")


def load_reference(folder: Path) -> Any:
    """In FP32, with its plainest attention and experts."""
    parsed = parse_config(json.loads((folder / "config.json").read_text()))
    return auto_class(parsed).from_pretrained(folder, config=parsed, dtype=torch.float32, **_PLAIN).eval()
