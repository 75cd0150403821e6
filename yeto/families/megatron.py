"""Which models the Megatron back end can train."""

from yeto.families import modes_off
from yeto.families.settings import ModelConfig, model_type

TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "kimi_k2", "glm4_moe")
_BIASES_ONLY_BEFORE_ATTENTION = ("qwen2", "glm4_moe")


def megatron_obstacle(config: ModelConfig) -> str | None:
    """What the back end cannot do, in words that follow its name."""
    kind = model_type(config)
    if kind not in TYPES or config.get("vision_config"):
        return f"has no layers for a {config.get('model_type')} model, only for {', '.join(TYPES)}"
    if config.get("attention_bias") and kind not in _BIASES_ONLY_BEFORE_ATTENTION:
        return "has no bias after attention, and the config sets attention_bias"
    if config.get("mlp_bias"):
        return "has no biases in an MLP, and the config sets mlp_bias"
    if config.get("hidden_act", "silu") != "silu":
        return f"has only the activation silu, and the config's hidden_act is {config['hidden_act']}"
    if config.get("rope_interleave") is False:
        return "rotates latent attention in pairs, and the config turns rope_interleave off"
    if "packing" in modes_off(config):
        return "takes only packed rows, and this model does not"
    return None
