"""What yeto must know of a model family, without torch."""

import re
from dataclasses import dataclass
from typing import Literal

from yeto.families.settings import ModelConfig, has_experts, text_config

Scheme = Literal["w4a8", "w8a8", "fp8"]

_PROJECTION = r"(gate|up|down)_proj"
USUAL_PROJECTIONS = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
EXPERT_TENSOR = re.compile(r"(?P<block>.*\.)experts\.(?P<expert>\d+)\.(?P<projection>\w+[._]weight)")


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
    projections: tuple[str, ...] = USUAL_PROJECTIONS
    """One expert's tensors in a quantized release. The last is its output's, and the others make up its input's."""
    transposed: bool = False
    """Whether fused experts without a gate are stored as [experts, in, out], which their shapes cannot tell."""
    transposes_codes: bool = False
    """Whether an engine wants each quantized expert as [in, out], with its scales in a row."""
    has_expert_biases: bool = False
    feed_forward: tuple[str, ...] = ()
    attention: tuple[str, ...] = ()
    is_routed: bool | None = None
    """Whether a checkpoint's tensors hold experts that can be quantized. None leaves it to the config."""

    def can_pack(self, config: ModelConfig) -> bool:
        """Whether several sequences can share a row by replacing attention alone, as the built-in engine does."""
        # Linear attention would carry its state from one sequence to the next.
        text = text_config(config)
        other_attention = set(text.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
        features = ("vision_config", "index_topk", "attn_logit_softcapping")
        return not other_attention and not any(text.get(feature) for feature in features)

    def quantized_modules(self, config: ModelConfig, scheme: Scheme) -> list[str]:
        """The linears that `scheme` quantizes, as patterns over whole module names. An engine matches the same."""
        is_routed = has_experts(config) if self.is_routed is None else self.is_routed
        experts = [self._experts_pattern] if is_routed else []
        dense = _covering([rf".*mlp\.(shared_experts?\.)?{_PROJECTION}$"], self.feed_forward)
        if scheme == "w4a8":
            return experts or dense
        if self.engine_keeps_gate_up_fused:
            dense.append(r".*mlp\.(shared_experts?\.)?gate_up_proj$")
        attention = _covering([r".*self_attn\.[qkvo]_proj$"], self.attention) if self.plain_attention else []
        return experts + dense + attention

    @property
    def _experts_pattern(self) -> str:
        if self.projections == USUAL_PROJECTIONS:
            return rf".*{self.block}\.experts\.\d+\.{_PROJECTION}$"
        # vLLM may rename such a block, and vLLM-Ascend asks for `gate_proj` whatever the checkpoint calls it.
        own_names = "|".join(name.removesuffix(".weight") for name in self.projections)
        return rf".*\.experts\.\d+\.({_PROJECTION}|{own_names})$"


def _covering(usual: list[str], modules: tuple[str, ...]) -> list[str]:
    """The usual patterns, and one more for each module of a layer that they miss."""
    missed = [module for module in modules if not re.match("|".join(usual), module)]
    return usual + [rf".*\.\d+\.{re.escape(module)}$" for module in missed]
