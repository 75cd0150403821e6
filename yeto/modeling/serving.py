"""A checkpoint in memory as an engine serves it: integer weights, and activations rounded to int8."""

from pathlib import Path
from typing import Any

import torch

from yeto.errors import BadInput
from yeto.modeling.building import Binding, allocate, bind, build_empty, disk_names, owner_of
from yeto.modeling.devices import Device
from yeto.modeling.grid import round_inputs_of
from yeto.modeling.linears import IntegerLinear, integer_linear
from yeto.quant.checkpoint import Checkpoint
from yeto.quant.quantization_config import WeightBits
from yeto.quant.weights import model_weights


def _is_integer(binding: Binding) -> bool:
    return binding.weights[0].stored.dtype == "I8"


class ServedModel:
    """Without `int8_activations`, a quantized checkpoint shows the error of its weights alone."""

    def __init__(self, folder: Path, device: Device, *, packed: bool, int8_activations: bool = True) -> None:
        checkpoint = Checkpoint.open(folder)
        self.model: Any = build_empty(checkpoint.config, device.compute_dtype, packed=packed).requires_grad_(False)
        self._names = disk_names(self.model)
        bindings = bind(self.model, model_weights(checkpoint), self._names)
        self._integer = {name for name, binding in bindings.items() if _is_integer(binding)}
        if self._integer and int8_activations:
            widths = WeightBits(checkpoint)
            for name in self._integer:
                module = owner_of(self.model, name)
                bits = widths.of(bindings[name].weights[0].name.removesuffix(".weight"))
                if device.is_host and isinstance(module, torch.nn.Linear) and (quick := integer_linear(module, bits)):
                    self.model.set_submodule(name.removesuffix(".weight"), quick)
                else:
                    round_inputs_of(module)
        allocate(self.model, device.place)
        self._fill(bindings)

    def reload(self, folder: Path) -> None:
        """Every name and shape is checked before the first value changes."""
        bindings = bind(self.model, model_weights(Checkpoint.open(folder)), self._names)
        if {name for name, binding in bindings.items() if _is_integer(binding)} != self._integer:
            raise BadInput(
                f"{folder}: is quantized differently from the weights being served. Restart the engine on it."
            )
        self._fill(bindings)

    def _fill(self, bindings: dict[str, Binding]) -> None:
        tensors = self.model.state_dict()
        for name, binding in bindings.items():
            if isinstance(module := owner_of(self.model, name), IntegerLinear) and name in self._integer:
                module.load(binding.weights[0])
            else:
                binding.read_into(tensors[name])
