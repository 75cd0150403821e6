"""A transformers model without weights."""

import copy
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

from yeto.errors import BadInput
from yeto.families.settings import FINDINGS_KEY, SAME_ARCHITECTURE
from yeto.modeling.adapters.llama4 import adapt_llama4
from yeto.modeling.attention.eager_blocks import attend_in_blocks
from yeto.modeling.attention.packed import attention_forward
from yeto.modeling.moe.experts import experts_forward, route_in_fp32, untranspose_experts
from yeto.quant.source import without_quantization

_OURS = "yeto"

transformers.AttentionInterface.register(_OURS, attention_forward)
ExpertsInterface.register(_OURS, experts_forward)


def _with_special_floats(value: Any) -> Any:
    """`save_pretrained` writes infinity as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_special_floats(item) for key, item in value.items()}


def parse_config(config: dict[str, Any]) -> Any:
    """From the content of config.json to transformers' own class."""
    settings = _with_special_floats(copy.deepcopy(without_quantization(config)))
    settings.pop(FINDINGS_KEY, None)
    name = settings.get("model_type")
    if name not in transformers.CONFIG_MAPPING and name in SAME_ARCHITECTURE:
        name = settings["model_type"] = SAME_ARCHITECTURE[name]
    if name in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[name].from_dict(settings)
    if "auto_map" in settings:
        raise BadInput(
            f"The model_type {name!r} is not in transformers {transformers.__version__}, and needs the code that comes "
            "with the model. Read that code, and then set `trust_remote_code: true` in the job."
        )
    raise BadInput(f"transformers {transformers.__version__} has no model_type {name!r}. Upgrade it.")


def auto_class(parsed: Any) -> Any:
    """The class that loads the whole checkpoint, with its towers."""
    if parsed.sub_configs and type(parsed) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(parsed) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise BadInput(f"transformers has no causal language model of the type {parsed.model_type}. Use another model.")


def build_empty(config: dict[str, Any], dtype: torch.dtype, *, packed: bool) -> Any:
    """Parameters are on the meta device, and buffers are real. A `packed` model must be called with `attend=`."""
    parsed = parse_config(config)
    attention: str | dict[str, str] | None = _OURS if packed else None
    if packed and config.get("vision_config"):
        attention = {"": "sdpa", "vision_config": "sdpa", "text_config": _OURS}

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = auto_class(parsed).from_config(
            parsed, dtype=dtype, attn_implementation=attention, experts_implementation=_OURS, trust_remote_code=False
        )
    attend_in_blocks(model)
    adapt_llama4(model)
    untranspose_experts(model)
    route_in_fp32(model)
    return model.eval()  # dropout would set the trainer apart from the sampler


def owner_of(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def allocate(model: Any, device: torch.device) -> None:
    """Give the parameters memory, keeping ties and the buffers' values."""
    for parameter in model.parameters():
        if parameter.is_meta:
            real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
    model.to(device)
