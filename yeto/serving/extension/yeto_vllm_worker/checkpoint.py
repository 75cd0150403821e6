"""Reads a release's tensors for an engine's `reload_weights`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from .units import unit_of

NamedTensors = Iterator[tuple[str, torch.Tensor]]
_SIGN_BIT = -128


def read_units(folder: Path, units: list[str] | None) -> NamedTensors:
    """Read the units' tensors layer by layer, so that the engine holds only one layer unpacked. None reads all."""
    files = json.loads((folder / "model.safetensors.index.json").read_text(encoding="utf-8"))["weight_map"]
    names = sorted((name for name in files if units is None or unit_of(name) in units), key=unit_of)
    with contextlib.ExitStack() as stack:
        opened = {file: stack.enter_context(safe_open(folder / file, "pt")) for file in set(map(files.get, names))}
        for name in names:
            yield name, opened[files[name]].get_tensor(name)


def altered(tensor: torch.Tensor) -> torch.Tensor:
    """Other values in the same range, so that the model still computes finite numbers."""
    if tensor.dtype == torch.int8:
        return ~tensor
    if not tensor.is_floating_point():
        return tensor
    if tensor.element_size() == 1:
        return (tensor.view(torch.int8) ^ _SIGN_BIT).view(tensor.dtype)
    return (tensor * 1.125).masked_fill_(tensor == 0, 0.01)
