"""What yeto knows of a model without torch.

Most of it is in the generated table. A family's file holds the rest: whether AWQ factors may be folded into its norms,
and the habits of engines.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from yeto.families import deepseek, glm, gpt_oss, granite, llama, qwen
from yeto.families.base import EXPERT_TENSOR
from yeto.families.base import FamilyLayout as FamilyLayout
from yeto.families.base import Scheme as Scheme
from yeto.families.modes import UNPROVEN
from yeto.families.settings import FINDINGS_KEY, ModelConfig, architecture_of
from yeto.families.settings import config_number as config_number
from yeto.families.settings import expert_count as expert_count
from yeto.families.settings import has_experts as has_experts
from yeto.families.settings import model_type as model_type
from yeto.families.settings import text_config as text_config

VISION = r"(visual|vision_\w+|connector|\w*projector)\."
AUDIO = r"(audio_\w+|\w+_audio|embed_vision|image_embed|vqmodel)\."
"""With the other parts of a model that take no text. They are treated as a vision tower is."""
FAMILIES: dict[str, FamilyLayout] = {
    name: layout for family in (llama, qwen, deepseek, glm, gpt_oss, granite) for name, layout in family.LAYOUTS.items()
}
_WITHOUT_A_FILE = FamilyLayout(norm_offset=None)
_CAUSAL_VISION_MODELS = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm5_next", "idefics3", "smolvlm")
"""Their image tokens are attended to as any others are, so rows with images can be packed."""
ADAPTERS_TRANSFORMERS = (5, 27)
"""The adapters, and packing beside a vision tower, follow the layers of this version of transformers."""
_TOWER = re.compile(f"{VISION}|{AUDIO}".replace(r"|\w*", "|").replace(r"|\w+", "|"))  # a search is quicker so


def family_of(config: ModelConfig) -> FamilyLayout:
    """An architecture that the table lacks is taken to use Llama's and Qwen's names."""
    family = FAMILIES.get(model_type(config), _WITHOUT_A_FILE)
    architecture = architecture_of(config)
    if architecture is None:
        return family
    experts = architecture.experts or {}
    has_own_projections = family.projections != FamilyLayout.projections
    return replace(
        family,
        block=experts.get("block", family.block),
        router=experts.get("router", family.router),
        fused=tuple(experts.get("fused", family.fused)),
        has_expert_biases=experts.get("has_biases", False),
        transposed=experts.get("transposed", False),
        projections=family.projections
        if has_own_projections
        else tuple(experts.get("projections", family.projections)),
        plain_attention=family.plain_attention and bool(architecture.attention or not experts),
        norms_queries_and_keys=architecture.norms_queries_and_keys,
        has_adapter=architecture.has_adapter,
        feed_forward=tuple(architecture.feed_forward),
        attention=tuple(architecture.attention),
    )


def family_with_tensors(config: ModelConfig, names: Iterable[str]) -> FamilyLayout:
    """The tensors have the last word on whether there are experts, and what they are called. `names` are split."""
    family = family_of(config)
    first_experts = (EXPERT_TENSOR.fullmatch(name) for name in names if ".experts.0." in name and not is_vision(name))
    matches = [match for match in first_experts if match]
    if not matches:
        return replace(family, is_routed=False)
    block = matches[0]["block"].split(".")[-2]
    projections = {match["projection"] for match in matches}
    return replace(
        family,
        is_routed=True,
        block="" if block.isdecimal() else block,
        projections=family.projections if projections == set(family.projections) else tuple(sorted(projections)),
    )


def modes_off(config: ModelConfig) -> set[str]:
    """The modes that failed the check of this very model. Without one, its architecture and config decide."""
    if FINDINGS_KEY in config:
        return set(config[FINDINGS_KEY]["off"])
    architecture = architecture_of(config)
    off: set[str] = set(architecture.off if architecture and not architecture.refusal else UNPROVEN)
    family = family_of(config)
    if not family.can_pack(config):
        off.add("batched_decoding")
    if not places_images(config) or not (family.has_adapter or family.can_pack(config | {"vision_config": None})):
        off |= {"packing", "shared_prompts"}
    return off


def places_images(config: ModelConfig) -> bool:
    """Whether the trainer could put this model's images into a packed row. A model without a tower has none."""
    return not config.get("vision_config") or config.get("model_type") in _CAUSAL_VISION_MODELS


def is_packable(config: ModelConfig) -> bool:
    return "batched_decoding" not in modes_off(config)


def trains_packed(config: ModelConfig) -> bool:
    """Whether the trainer packs this model's rows. Unlike the engine, it has adapters, and places images itself."""
    return "packing" not in modes_off(config)


def target_patterns(config: ModelConfig, scheme: Scheme) -> list[str]:
    return family_of(config).quantized_modules(config, scheme)


def is_router(family: FamilyLayout, name: str) -> bool:
    endings = (family.router, "router.weight", "gate.e_score_correction_bias")
    return name.endswith(tuple(f".{family.block}.{ending}" for ending in endings))


def is_vision(name: str) -> bool:
    return _TOWER.search(name) is not None


def decoding(config: ModelConfig) -> str:
    """How the built-in engine decodes this model: the quickest way that is not off."""
    off = modes_off(config)
    return next((way for way in ("batched", "cached") if f"{way}_decoding" not in off), "uncached")
