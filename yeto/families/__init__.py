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


def target_patterns(config: ModelConfig, scheme: Scheme) -> list[str]:
    return family_of(config).quantized_modules(config, scheme)


def is_router(family: FamilyLayout, name: str) -> bool:
    endings = (family.router, "router.weight", "gate.e_score_correction_bias")
    return name.endswith(tuple(f".{family.block}.{ending}" for ending in endings))


def is_vision(name: str) -> bool:
    return re.search(VISION, name) is not None
