"""The architectures of the sweep, and a config of each as a published model would have it."""

import json
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

WITH_IMAGES = ("glm4v_moe", "glm5_next", "idefics3", "kimi_k25", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm")
"""These are not listed as causal language models, and are swept too."""

_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_QWEN4_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
_QWEN4_INDEXER |= {"indexer_compress_ratio": 4}
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {**_EXPERTS, "topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3},
    "dots1": _EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 151}},
    "gemma4": {"text_config": _GEMMA4_EXPERTS},
    "gemma4_text": _GEMMA4_EXPERTS,
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _QWEN4_INDEXER},
    "qwen4_exp_text": _QWEN4_INDEXER,
    "xmod": {"default_language": "en_XX"},
}
"""Where a class's defaults build no model, or leave out the layers that its published models have."""


def model_types() -> list[str]:
    known = [name for name in WITH_IMAGES if name in transformers.CONFIG_MAPPING]
    return sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *known})


def is_decoder_only(model_type: str) -> bool:
    """transformers also lists encoders that can be run causally, and the decoding halves of other models."""
    others = (
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    )
    return not any(model_type in names for names in others)


def config_of(model_type: str) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model(model_type, **_COMPLETIONS.get(model_type, {}))
    settings: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    for key, value in (("is_decoder", True), ("causal", True), ("is_encoder_decoder", False)):
        if key in settings:
            settings[key] = value
    return settings
