"""A model's config as transformers reads it: with its class's defaults, and under the usual names."""

from typing import Any

from yeto.families.table import Architecture, architectures

ModelConfig = dict[str, Any]

FINDINGS_KEY = "yeto_findings"
"""In the plan's copy of a config, what the model check found of that very model. No checkpoint has it."""
SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
"""Types that transformers lacks, and that its own Kimi K2.5 reads as another."""


def architecture_of(config: ModelConfig) -> Architecture | None:
    """That of the language model, and None if the table lacks it."""
    for settings in (config.get("text_config") or {}, config):
        name = str(settings.get("model_type"))
        architecture = architectures().get(SAME_ARCHITECTURE.get(name, name))
        if architecture:
            return architecture
    return None


def _under_both_names(settings: ModelConfig, architecture: Architecture) -> ModelConfig:
    aliases = architecture.aliases.items()
    own = {own_name: settings[usual_name] for usual_name, own_name in aliases if usual_name in settings}
    usual = {usual_name: settings[own_name] for usual_name, own_name in aliases if own_name in settings}
    return own | usual | settings


def text_config(config: ModelConfig) -> ModelConfig:
    """The language model's settings, which a multimodal wrapper nests."""
    settings = {**config, **(config.get("text_config") or {})}
    architecture = architecture_of(config)
    if architecture:
        settings = _under_both_names(architecture.defaults, architecture) | _under_both_names(settings, architecture)
    if FINDINGS_KEY in config:
        settings |= config[FINDINGS_KEY]["settings"]
    return settings


def model_type(config: ModelConfig) -> str:
    return str(text_config(config).get("model_type")).removesuffix("_text")


def config_number(config: ModelConfig, *names: str) -> int:
    """The first of these settings that is a number other than 0, or else 0. Of one for each layer, the largest."""
    text = text_config(config)
    for name in names:
        values = text[name] if isinstance(text.get(name), list) else [text.get(name)]
        number = max((value for value in values if isinstance(value, int)), default=0)
        if number:
            return number
    return 0


def expert_count(config: ModelConfig) -> int:
    """The routed experts in each MoE layer, or 0 for a dense model."""
    if FINDINGS_KEY in config:
        return config_number(config, "num_experts")
    architecture = architecture_of(config)
    if architecture and architecture.experts is None:
        return 0
    return config_number(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def has_experts(config: ModelConfig) -> bool:
    return expert_count(config) > 0
