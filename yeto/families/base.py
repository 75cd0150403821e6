"""What yeto must know of a model family, without torch."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

ModelConfig = dict[str, Any]
Scheme = Literal["w4a8", "w8a8", "fp8"]

_PROJECTION = r"(gate|up|down)_proj"


def text_config(config: ModelConfig) -> ModelConfig:
    """The language model's settings, which a multimodal wrapper nests."""
    return {**config, **(config.get("text_config") or {})}


def model_type(config: ModelConfig) -> str:
    return str(text_config(config).get("model_type")).removesuffix("_text")


def config_number(config: ModelConfig, *names: str) -> int:
    """The first of these settings that is a number other than 0, or else 0. Families name the same thing variously."""
    text = text_config(config)
    return next((text[name] for name in names if isinstance(text.get(name), int) and text[name]), 0)


def expert_count(config: ModelConfig) -> int:
    """The routed experts in each MoE layer, or 0 for a dense model."""
    return config_number(config, "num_experts", "num_local_experts", "n_routed_experts")


def has_experts(config: ModelConfig) -> bool:
    return expert_count(config) > 0


class ExpertLayout(NamedTuple):
    experts: int
    """The routed experts in a layer."""
    per_token: int
    width: int
    """The intermediate size of each."""


class ModelFamily(Protocol):
    def can_pack(self, config: ModelConfig) -> bool:
        """Whether several sequences can share a row by replacing attention alone, as the built-in engine does."""

    def quantized_modules(self, config: ModelConfig, scheme: Scheme) -> list[str]:
        """The linears that `scheme` quantizes, as patterns over whole module names. An engine matches the same ones."""

    def expert_layout(self, config: ModelConfig) -> ExpertLayout | None:
        """None for a dense model."""


@dataclass(frozen=True)
class FamilyLayout:
    """A family that differs from Llama only in these values."""

    block: str = "mlp"
    """The feed-forward block's name in a layer."""
    router: str = "gate.weight"
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    """The block's two tensors, where experts are stored fused. Their shapes tell whether they are transposed."""
    plain_attention: bool = True
    """Whether attention is q, k, v and o, which W8A8 then covers. Engines want latent and linear attention in BF16."""
    norm_offset: float | None = 0.0
    """A norm multiplies by this plus its weight. None means that the norms are unknown, so nothing may be folded."""
    norms_queries_and_keys: bool = False
    clamps_up_projection: bool = False
    """Whether it does so even when the config has no `swiglu_limit`."""
    engine_keeps_gate_up_fused: bool = False
    """Whether an engine matches a dense MLP by its fused name, and not by the two that the checkpoint has."""
    has_adapter: bool = False
    """Whether `modeling.adapters` computes its linear and sparse attention over a packed row."""

    def can_pack(self, config: ModelConfig) -> bool:
        # Linear attention would carry its state from one sequence to the next.
        text = text_config(config)
        other_attention = set(text.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
        features = ("vision_config", "index_topk", "attn_logit_softcapping")
        return not other_attention and not any(text.get(feature) for feature in features)

    def quantized_modules(self, config: ModelConfig, scheme: Scheme) -> list[str]:
        experts = [rf".*{self.block}\.experts\.\d+\.{_PROJECTION}$"] if has_experts(config) else []
        dense = [rf".*mlp\.(shared_experts?\.)?{_PROJECTION}$"]
        if scheme == "w4a8":
            return experts or dense
        if self.engine_keeps_gate_up_fused:
            dense.append(r".*mlp\.(shared_experts?\.)?gate_up_proj$")
        attention = [r".*self_attn\.[qkvo]_proj$"] if self.plain_attention else []
        return experts + dense + attention

    def expert_layout(self, config: ModelConfig) -> ExpertLayout | None:
        if not has_experts(config):
            return None
        return ExpertLayout(
            experts=expert_count(config),
            per_token=config_number(config, "num_experts_per_tok"),
            width=config_number(config, "moe_intermediate_size", "intermediate_size"),
        )
