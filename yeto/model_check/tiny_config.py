"""A config made small. It keeps the size of a head, every switch, and every kind of layer.

Only here are keys told apart by their names. A key that is misjudged makes the copy large or unbuildable, and cannot
make a wrong model pass, since transformers and yeto get the same copy.
"""

import re
from typing import Any

Settings = dict[str, Any]

VOCABULARY = 160
EXPERTS = 6
EXPERTS_PER_TOKEN = 2
EXPERT_WIDTH = 48
WINDOW = 8
"""The model check's sequences are longer, so that they pass each window, chunk and budget of attention."""
_HEADS = 4
_WIDE_HEAD = 160
_WIDTH = 64

_HIDDEN_KEYS = ("hidden_size", "n_embd", "d_model", "emb_dim", "embedding_dim", "embed_dim")
_HEAD_KEYS = ("num_attention_heads", "decoder_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_FIXED = {
    r"(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|experts_per_token": EXPERTS_PER_TOKEN,
    r"n_group|num_expert_group|zero_expert_num|(mamba_)?n_?groups|o_groups|split_ngram_parts|hc_sinkhorn_iters": 2,
    r"index_(kpool|compression|num_local_tokens|num_sink_tokens)": 4,
    r"topk_group|index_num_heads": 1,
    r"(moe|expert)_(intermediate|ffn_hidden)_size": EXPERT_WIDTH,
    r"\w*window(_size|_len)?|\w*chunk_?(size|length)|local_attention|floor_scale|index_topk|indexer_budget": WINDOW,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|_ff|_ff_dim|lora_rank)|dff|[nd]_inner|feed_forward_size": _WIDTH,
    r"base_channels|codebook_size": _WIDTH,
    r"\w*(d_state|state_size)": 16,
}
_HEAD_COUNT = re.compile(r"(?!index|n_mamba).*(heads|n_head|num_query_groups)")
_SCALES_WITH_HIDDEN = re.compile(r"mamba_(d_ssm|headdim)|attention_hidden_size|hidden_size_global")
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|num_blocks|depth")
_TOKEN = re.compile(r"\w*token_(id|index|ids)|\w+_index|\w*pad\w*_idx")


def _first(settings: Settings, keys: tuple[str, ...]) -> int:
    return next((settings[key] for key in keys if type(settings.get(key)) is int), 0)


def _smaller(key: str, value: int, settings: Settings) -> int:
    hidden = _first(settings, _HIDDEN_KEYS)
    heads = _first(settings, _HEAD_KEYS) or max(_HEADS, hidden // 32)
    kept_heads = min(heads, _HEADS if hidden // heads < _WIDE_HEAD else 2)
    if _TOKEN.fullmatch(key):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 23
    if re.fullmatch(r"(\w*_)?vocab_size(_per_layer_input|_base)?|\w*_group_vocab", key):
        return VOCABULARY
    if key in ("max_position_embeddings", "n_positions"):
        return max(value, 8 * WINDOW)
    for pattern, limit in _FIXED.items():
        if re.fullmatch(pattern, key):
            return min(value, limit)
    if re.search("key_value_heads|kv_heads|n_heads_kv|kv_n_heads|query_groups", key):
        return kept_heads if value == heads else min(value, kept_heads // 2 or 1)
    if _HEAD_COUNT.fullmatch(key):
        return kept_heads if value == heads else max(min(value, 2), value * kept_heads // heads)
    if (value == hidden and re.search("size|dim|width|embd|d_model", key)) or _SCALES_WITH_HIDDEN.fullmatch(key):
        return value * kept_heads // heads
    return value


def _narrowed(part: Settings, whole: Settings | None = None) -> Settings:
    """`whole` has the sizes that `part` is scaled by, if it is one layer's."""
    settings = whole or part
    narrow: Settings = {}
    for key, value in part.items():
        if type(value) is int and value > 0:
            narrow[key] = _smaller(key, value, settings)
        elif isinstance(value, list) and value and all(type(item) is int and item > 0 for item in value):
            narrow[key] = [_smaller(key, item, settings) for item in value]
        elif key == "per_layer_config" and value:
            narrow[key] = {layer: _narrowed(own, settings) for layer, own in value.items()}
        elif isinstance(value, dict) and key.endswith("_config"):
            narrow[key] = _narrowed(value)
        else:
            narrow[key] = value
    return narrow


def narrowed(config: Settings) -> Settings:
    """With all of the language model's layers, and one of each tower's."""
    narrow = _narrowed(config)
    for tower in ("vision_config", "audio_config"):
        if narrow.get(tower):
            widths = [_first(whole.get("text_config") or whole, _HIDDEN_KEYS) for whole in (config, narrow)]
            outputs = {key: widths[1] for key, value in config[tower].items() if "out" in key and value == widths[0]}
            narrow[tower] = with_layers(narrow[tower] | outputs, 1)
    return narrow


def with_layers(config: Settings, layers: int) -> Settings:
    """Only the first layers of the language model."""
    if config.get("text_config"):
        return config | {"text_config": with_layers(config["text_config"], layers)}
    depths = {value for key, value in config.items() if _DEPTH.fullmatch(key) and type(value) is int}
    shallow: Settings = {}
    for key, value in config.items():
        if _DEPTH.fullmatch(key) and type(value) is int:
            shallow[key] = min(value, layers)
        elif key == "per_layer_config" and value:
            shallow[key] = {layer: own for layer, own in value.items() if int(layer) < layers}
        elif isinstance(value, list) and len(value) in depths:
            shallow[key] = value[:layers]
        elif (
            isinstance(value, list) and re.search("layer|idx|indexes", key) and all(type(item) is int for item in value)
        ):
            shallow[key] = [number for number in value if number < layers]
        else:
            shallow[key] = value
    return shallow
