"""The model families. Each has a file here, and an entry in FAMILIES."""

import re

from yeto.errors import BadInput
from yeto.families import deepseek, glm, granite, llama, qwen
from yeto.families.base import FamilyLayout as FamilyLayout
from yeto.families.base import ModelConfig, ModelFamily
from yeto.families.base import Scheme as Scheme
from yeto.families.base import config_number as config_number
from yeto.families.base import expert_count as expert_count
from yeto.families.base import has_experts as has_experts
from yeto.families.base import model_type as model_type
from yeto.families.base import text_config as text_config

VISION = r"(visual|vision_\w+|connector|\w*projector)\."
FAMILIES: dict[str, FamilyLayout] = llama.LAYOUTS | qwen.LAYOUTS | deepseek.LAYOUTS | glm.LAYOUTS | granite.LAYOUTS
_UNLISTED = FamilyLayout(norm_offset=None)
_CAUSAL_VISION_MODELS = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe", "glm5_next", "idefics3", "smolvlm")
"""Their image tokens are attended to as any others are, so rows with images can be packed."""
ADAPTERS_TRANSFORMERS = (5, 27)
"""The adapters, and packing beside a vision tower, follow the layers of this version of transformers."""


def family_of(config: ModelConfig) -> FamilyLayout:
    """An unlisted dense model is taken to use Llama's names."""
    if model_type(config) not in FAMILIES and has_experts(config):
        raise BadInput(
            f"config.json: the experts of model_type {model_type(config)!r} have no known layout. "
            "Add its family to yeto/families/."
        )
    return FAMILIES.get(model_type(config), _UNLISTED)


def is_packable(config: ModelConfig) -> bool:
    family: ModelFamily = FAMILIES.get(model_type(config), _UNLISTED)
    return family.can_pack(config)


def trains_packed(config: ModelConfig) -> bool:
    """Whether the trainer packs this model's rows. Unlike the engine, it has adapters, and places images itself."""
    if "vision_config" in config and config.get("model_type") not in _CAUSAL_VISION_MODELS:
        return False
    family = FAMILIES.get(model_type(config), _UNLISTED)
    return family.has_adapter or family.can_pack(config | {"vision_config": None})


def target_patterns(config: ModelConfig, scheme: Scheme) -> list[str]:
    return family_of(config).quantized_modules(config, scheme)


def is_router(family: FamilyLayout, name: str) -> bool:
    endings = (family.router, "router.weight", "gate.e_score_correction_bias")
    return name.endswith(tuple(f".{family.block}.{ending}" for ending in endings))


def is_vision(name: str) -> bool:
    return re.search(VISION, name) is not None
