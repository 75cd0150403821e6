"""The forward passes of layers whose own code in transformers cannot take a packed row.

Each uses the layer's own weights and submodules, and gets the row as `attend`.
"""

import functools
from collections.abc import Callable
from typing import Any

from yeto.modeling.adapters import linear, sparse

_FORWARDS: dict[str, Callable[..., Any]] = {
    "Glm5NextTextLinearAttention": linear.glm_delta_attention,
    "Qwen3NextGatedDeltaNet": linear.qwen_next_gated_delta_net,
    "Qwen3_5GatedDeltaNet": linear.qwen_gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": linear.qwen_gated_delta_net,
    "Glm5NextTextAttention": sparse.glm_pooled_attention,
    "GlmMoeDsaAttention": sparse.glm_token_attention,
    "DeepseekV32Attention": sparse.deepseek_attention,
}
NO_MASKS = dict.fromkeys(("full_attention", "linear_attention", "indexed_attention"))
"""Given as `attention_mask`, it keeps an adapted model from building masks of its own."""


def adapt_to_packed_rows(model: Any) -> bool:
    """Returns whether the model has any such layer."""
    adapted = [module for module in model.modules() if type(module).__name__ in _FORWARDS]
    for module in adapted:
        module.forward = functools.partial(_FORWARDS[type(module).__name__], module)
    return bool(adapted)
