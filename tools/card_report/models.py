"""The report's models. Their weights are random, since a machine with a card may have no network."""

import copy
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from tools.published_models import CONFIGS

_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_CHARACTERS = "0123456789+?= abcdefghijklmnopqrstuvwxyz"
_SMALL = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_SMALL_ATTENTION = {"num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}


def _glm(layers: int, **text: Any) -> dict[str, Any]:
    """Its last layer has sparse attention, and the others linear."""
    config = copy.deepcopy(CONFIGS["GLM-5.3-Flash"])
    config["text_config"] |= {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention"] * (layers - 1) + ["deepseek_sparse_attention"],
        "mlp_layer_types": ["sparse"] * layers,
        "first_k_dense_replace": 0,
        **_TOKEN_IDS,
        **text,
    }
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "projection_intermediate_size": 16, "num_heads": 2}
    config["vision_config"] = tower | {"out_hidden_size": config["text_config"]["hidden_size"]}
    return config | {"image_token_id": config["text_config"]["vocab_size"] - 1}


def small_config(kind: str) -> dict[str, Any]:
    """A model that trains in seconds, with heads as wide as the vendors' kernels need."""
    if kind == "dense":
        return {"model_type": "qwen3", **_SMALL, **_SMALL_ATTENTION, **_TOKEN_IDS}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
    if kind == "moe":
        return small_config("dense") | experts | {"model_type": "qwen3_moe", "num_experts": 8}
    latent = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_head_dim"), 64)
    linear = CONFIGS["GLM-5.3-Flash"]["text_config"]["linear_attn_config"] | {"num_heads": 2}
    more = {"n_routed_experts": 8, "num_key_value_heads": 4, "index_topk": 8, "linear_attn_config": linear}
    return _glm(2, **_SMALL, **experts, **latent, **more)


def timed_config(kind: str, *, is_shallow: bool = False) -> dict[str, Any]:
    """Published widths, with as many layers as one card holds. A shallow one needs the same kernels, in a few GiB."""
    if kind == "dense":
        return CONFIGS["Qwen3-1.7B"] | ({"num_hidden_layers": 2} if is_shallow else {})
    if kind == "moe":  # 3 of 48 layers, with as small a share of the vocabulary
        config = CONFIGS["Qwen3-30B-A3B"] | {"num_hidden_layers": 3, "vocab_size": 9472}
        return config | ({"num_hidden_layers": 2, "num_experts": 8} if is_shallow else {})
    # In the example a rank has 18 of the 288 experts, and gets as many rows as it sends.
    return _glm(2 if is_shallow else 4, n_routed_experts=8 if is_shallow else 18, vocab_size=13_824)


def parsed(config: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def random_model(config: dict[str, Any], place: torch.device, **options: Any) -> Any:
    has_tower = "vision_config" in config
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with place:
        return loader.from_config(parsed(config), dtype=torch.bfloat16, **options)


def save_tokenizer(folder: Path) -> None:
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", "<unk>", *_CHARACTERS])}
    characters = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    characters.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    characters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "<s>{% for message in messages %}{{ message.content }}{% endfor %}="
    tokenizer.save_pretrained(folder)
