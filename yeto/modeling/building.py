"""A transformers model without weights, and which of a checkpoint's tensors fill each of its parameters."""

import copy
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.moe import ExpertsInterface

from yeto.errors import BadInput, some
from yeto.modeling.arrays import to_torch
from yeto.modeling.attention import attention_forward
from yeto.modeling.experts import experts_forward, route_in_fp32
from yeto.quant.weights import Weight

_OURS = "yeto"
_CHUNK_ELEMENTS = 1 << 22
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")

transformers.AttentionInterface.register(_OURS, attention_forward)
ExpertsInterface.register(_OURS, experts_forward)


def build_empty(config: dict[str, Any], dtype: torch.dtype, *, packed: bool) -> Any:
    """Parameters are on the meta device, and buffers are real. A `packed` model must be called with `attend=`."""
    settings = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise BadInput(
            f"transformers {transformers.__version__} has no model_type {settings.get('model_type')!r}. Upgrade it."
        )
    parsed = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    loader = (
        transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    )

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        attention: str | dict[str, str] = _OURS if packed else "sdpa"
        if packed and "vision_config" in config:
            attention = {"": "sdpa", "vision_config": "sdpa", "text_config": _OURS}
        model = loader.from_config(parsed, dtype=dtype, attn_implementation=attention, experts_implementation=_OURS)
    route_in_fp32(model)
    return model.eval()  # dropout would set the trainer apart from the sampler


class Binding(NamedTuple):
    weights: list[Weight]
    """Laid end to end, these are the tensor."""
    aliases: list[str]
    """Other names under which the checkpoint stores a tied tensor."""

    def read_into(self, target: torch.Tensor, start: int = 0) -> None:
        """Fill `target` with the tensor's elements from `start` on, and read no others."""
        flat = target.view(-1)
        for weight, offset in self.offsets():
            first = max(start, offset)
            last = min(start + len(flat), offset + weight.elements)
            for at in range(first, last, _CHUNK_ELEMENTS):
                stop = min(at + _CHUNK_ELEMENTS, last)
                flat[at - start : stop - start] = to_torch(weight.read_elements(at - offset, stop - offset))

    def offsets(self) -> list[tuple[Weight, int]]:
        return list(
            zip(
                self.weights,
                itertools.accumulate((weight.elements for weight in self.weights), initial=0),
                strict=False,
            )
        )


def disk_names(model: Any) -> dict[str, list[list[str]]]:
    """For each parameter and stored buffer, its tensors' names on disk. A tied one has a list for each of its names."""
    first_names: dict[int, str] = {}
    names: dict[str, list[list[str]]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        fused = _FUSED.fullmatch(name)
        if fused:
            parts = fused[2].split("_")
            on_disk = [f"{fused[1]}.{expert}.{part}_proj.weight" for expert in range(len(tensor)) for part in parts]
        else:
            on_disk = list(revert_weight_conversion(model, {name: torch.empty(tensor.shape, device="meta")}))
        names.setdefault(first_names.setdefault(id(tensor), name), []).append(on_disk)
    return names


def bind(
    model: Any, weights: Mapping[str, Weight], names: dict[str, list[list[str]]] | None = None
) -> dict[str, Binding]:
    """Every parameter must be found, whole: one left as it was would be served as noise."""
    bindings = {}
    tensors = model.state_dict(keep_vars=True)
    for name, spellings in (names or disk_names(model)).items():
        present = [spelling for spelling in [*spellings, [name]] if all(disk_name in weights for disk_name in spelling)]
        folder = next(iter(weights.values())).stored.path.parent
        if not present:
            missing = [disk_name for disk_name in spellings[0] if disk_name not in weights]
            raise BadInput(f"{folder}: lacks {some(missing)}. Save the whole model.")
        parts = [weights[disk_name] for disk_name in present[0]]
        if (
            sum(weight.elements for weight in parts) != tensors[name].numel()
            or parts[0].shape[-1:] != tensors[name].shape[-1:]
        ):
            raise BadInput(
                f"{folder}: {parts[0].name} is {list(parts[0].shape)}, which does not fit the "
                f"{list(tensors[name].shape)} that config.json describes. Take both from the same model."
            )
        bindings[name] = Binding(parts, [spelling[0] for spelling in present[1:] if spelling != present[0]])
    return bindings


def owner_of(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def allocate(model: Any, device: torch.device) -> None:
    """Give the parameters memory, keeping ties and the buffers' values."""
    for parameter in model.parameters():
        if parameter.is_meta:
            real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
    model.to(device)
