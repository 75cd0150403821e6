"""A checkpoint in memory as an engine serves it: integer weights, and activations rounded to int8."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from yeto.errors import BadInput
from yeto.families.attention import AttentionSizes
from yeto.modeling.devices import Device
from yeto.modeling.head import use_fp32_head
from yeto.modeling.kernels.selection import kernels_for
from yeto.modeling.moe.experts import expert_modules
from yeto.modeling.quantized.activations import round_inputs_of
from yeto.modeling.quantized.linears import IntegerLinear, integer_linear, lay_out_weights
from yeto.modeling.structure.meta_model import allocate, build_empty, owner_of
from yeto.modeling.structure.tensor_map import Binding, bind
from yeto.quant.files.checkpoint import Checkpoint
from yeto.quant.files.heads import with_true_ties
from yeto.quant.files.weights import model_weights
from yeto.quant.grid import FP8, activation_bits
from yeto.quant.quantization_config import WeightBits, stored_format


class ServedModel:
    """Without `int8_activations`, a quantized checkpoint shows the error of its weights alone."""

    def __init__(
        self, folder: Path, device: Device, *, packed: bool, int8_activations: bool = True, fp32_head: bool = False
    ) -> None:
        self._has_fp32_head = fp32_head
        checkpoint = Checkpoint.open(folder)
        weights = model_weights(checkpoint)
        config = with_true_ties(checkpoint.config, weights)
        self.model: Any = build_empty(config, device.compute_dtype, packed=packed).requires_grad_(False)
        bindings = bind(self.model, weights)
        self._int8_activations = int8_activations
        self._decodes_on_host = packed and device.is_host
        self._widths = self._integer_widths(checkpoint, bindings)
        uses = Counter(parameter for _, parameter in self.model.named_parameters(remove_duplicate=False))
        for name, bits in self._widths.items():
            module = owner_of(self.model, name)
            is_plain = type(module) is torch.nn.Linear and uses[module.weight] == 1 and not bindings[name].convert
            has_kernel = device.is_host and is_plain and bits != FP8
            replacement = integer_linear(module, bits) if has_kernel else None
            if replacement:
                self.model.set_submodule(name.removesuffix(".weight"), replacement)
            else:
                round_inputs_of(module, bits=activation_bits(bits))
        for experts in expert_modules(self.model):
            experts.kernels = kernels_for(device, AttentionSizes(), has_experts=True)
        allocate(self.model, device.place)
        self._fill(bindings)

    def reload(self, folder: Path) -> None:
        """Every name, shape and width is checked before the first value changes."""
        checkpoint = Checkpoint.open(folder)
        bindings = bind(self.model, model_weights(checkpoint))
        if self._integer_widths(checkpoint, bindings) != self._widths:
            raise BadInput(
                f"{folder}: is quantized differently from the weights being served. Restart the engine on it."
            )
        self._fill(bindings)

    def _integer_widths(self, checkpoint: Checkpoint, bindings: dict[str, Binding]) -> dict[str, int]:
        """The bits of each weight that meets rounded activations. They choose its kernel."""
        if stored_format(checkpoint.config) == "fp8" and self._int8_activations:
            return {name: FP8 for name, binding in bindings.items() if binding.weights[0].stored.dtype == "F8_E4M3"}
        integer = {
            name: binding.weights[0] for name, binding in bindings.items() if binding.weights[0].stored.dtype == "I8"
        }
        if not (integer and self._int8_activations):
            return {}
        widths = WeightBits(checkpoint)
        return {name: widths.of(weight.name.removesuffix(".weight")) for name, weight in integer.items()}

    def _fill(self, bindings: dict[str, Binding]) -> None:
        tensors = self.model.state_dict()
        for name, binding in bindings.items():
            module = owner_of(self.model, name)
            if isinstance(module, IntegerLinear) and name in self._widths:
                module.load(binding.weights[0])
            else:
                binding.read_into(tensors[name])
        if self._decodes_on_host:
            lay_out_weights(self.model)
        if self._has_fp32_head:
            use_fp32_head(self.model)
