"""A checkpoint in memory as an engine serves it: integer weights, and activations rounded to int8."""

from pathlib import Path
from typing import Any

import torch

from yeto.errors import BadInput
from yeto.hardware.processor import multiplies_int8
from yeto.modeling.arrays import to_torch
from yeto.modeling.building import Binding, allocate, bind, build_empty, disk_names, owner_of
from yeto.modeling.devices import Device
from yeto.modeling.grid import activation_codes, round_inputs_of
from yeto.quant.checkpoint import Checkpoint
from yeto.quant.weights import Weight, model_weights


class IntegerLinear(torch.nn.Module):
    """int8 by int8, summed exactly, and scaled afterwards."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(linear.weight.shape, dtype=torch.int8), requires_grad=False)
        self.scales = torch.empty(linear.out_features)
        self.bias = linear.bias

    def load(self, weight: Weight) -> None:
        assert weight.scales is not None
        weight.stored.read(0, weight.elements, self.weight.data.view(-1).view(torch.uint8).numpy())
        self.scales.copy_(to_torch(weight.scales.read(0, weight.rows)))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        codes, scales = activation_codes(inputs.reshape(-1, inputs.shape[-1]))
        sums = torch._int_mm(codes.to(torch.int8), self.weight.T).float().mul_(scales).mul_(self.scales)
        return (sums if self.bias is None else sums.add_(self.bias)).to(inputs.dtype).view(*inputs.shape[:-1], -1)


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
        has_kernel = device.place.type == "cpu" and multiplies_int8()
        for name in self._integer if int8_activations else ():
            module = owner_of(self.model, name)
            if has_kernel and isinstance(module, torch.nn.Linear):
                self.model.set_submodule(name.removesuffix(".weight"), IntegerLinear(module))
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
