"""How each model family names its parts. A new family is one entry in FAMILIES."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from yeto.errors import BadInput

Scheme = Literal["w4a8", "w8a8"]

VISION = r"(visual|vision_\w+|connector|\w*projector)\."
_PROJECTION = r"(gate|up|down)_proj"


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a multimodal wrapper nests."""
    return {**config, **(config.get("text_config") or {})}


@dataclass(frozen=True)
class FamilyLayout:
    block: str = "mlp"
    """The feed-forward block's name in a layer."""
    router: str = "gate.weight"
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    """The block's two tensors, where experts are stored fused. Their shapes tell whether they are transposed."""
    plain_attention: bool = True
    """Whether attention is q, k, v and o, which W8A8 then covers. Engines want latent and linear attention in BF16."""
    norm_offset: float | None = 0.0
    """A norm multiplies by this plus its weight. None means that the norms are unknown, so nothing may be folded."""


_LATENT = FamilyLayout(plain_attention=False)
_QWEN3_5 = FamilyLayout(plain_attention=False, norm_offset=1.0)
_UNLISTED = FamilyLayout(norm_offset=None)

FAMILIES: dict[str, FamilyLayout] = {
    **dict.fromkeys(("llama", "mistral", "granite", "smollm3", "qwen2", "qwen3", "qwen3_vl"), FamilyLayout()),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "glm4_moe"), FamilyLayout()),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa", "glm5_next"), _LATENT),
    "qwen3_5_moe": _QWEN3_5,
    "granitemoe": FamilyLayout(
        "block_sparse_moe", "router.layer.weight", ("input_linear.weight", "output_linear.weight")
    ),
}


def has_experts(config: dict[str, Any]) -> bool:
    return any(text_config(config).get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def is_packable(config: dict[str, Any]) -> bool:
    """Whether sequences can share a row and a prompt. Linear attention would carry its state from one to the next."""
    text = text_config(config)
    kinds = set(text.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
    return not (kinds or any(text.get(key) for key in ("vision_config", "index_topk", "attn_logit_softcapping")))


def model_type(config: dict[str, Any]) -> str:
    return str(text_config(config).get("model_type")).removesuffix("_text")


def family_of(config: dict[str, Any]) -> FamilyLayout:
    """An unlisted dense model is taken to use Llama's names."""
    if model_type(config) not in FAMILIES and has_experts(config):
        raise BadInput(
            f"config.json: the experts of model_type {model_type(config)!r} have no known layout. "
            "Add its entry to FAMILIES in yeto/quant/families.py."
        )
    return FAMILIES.get(model_type(config), _UNLISTED)


def target_patterns(config: dict[str, Any], scheme: Scheme) -> list[str]:
    """The linears that `scheme` quantizes, as patterns over whole module names. An engine matches the same ones."""
    family = family_of(config)
    experts = [rf".*{family.block}\.experts\.\d+\.{_PROJECTION}$"] if has_experts(config) else []
    dense = [rf".*mlp\.(shared_experts?\.)?{_PROJECTION}$"]
    if scheme == "w4a8":
        return experts or dense
    return experts + dense + ([r".*self_attn\.[qkvo]_proj$"] if family.plain_attention else [])


def is_router(family: FamilyLayout, name: str) -> bool:
    endings = (family.router, "router.weight", "gate.e_score_correction_bias")
    return name.endswith(tuple(f".{family.block}.{ending}" for ending in endings))


def is_vision(name: str) -> bool:
    return re.search(VISION, name) is not None
