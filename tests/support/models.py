"""Tiny models of each family, and an independent statement of the grid."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from yeto.families import ADAPTERS_TRANSFORMERS
from yeto.hardware.versions import series

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE, VISION_START = 47, 46
_CHARACTERS = [*"0123456789+?= ", *"abcdefghijklmnopqrstuvwxyzW"]
_COMMON = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_COMMON |= {"num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LATENT = {
    **_EXPERTS,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
}
_LATENT |= {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8, "num_key_value_heads": 4}
# With few indexer heads, many scores would be exactly 0, and such ties may fall either way.
_SPARSE = {**_LATENT, "index_n_heads": 32, "index_head_dim": 8, "index_topk": 64}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_GLM5_LAYERS = {
    "layer_types": ["linear_attention", "deepseek_sparse_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
_GLM5_LINEAR = {"num_heads": 4, "head_dim": 8, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_SETTINGS = {
    "llama": {**_COMMON, "tie_word_embeddings": True},
    "mistral": {**_COMMON, "sliding_window": 4, "num_key_value_heads": 4},
    "qwen2": _COMMON,
    "qwen3_moe": {**_COMMON, **_EXPERTS, "num_experts": 3, "head_dim": 8},
    "qwen2_moe": {**_COMMON, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "granitemoe": {**_COMMON, "num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 2.0},
    "deepseek_v3": {**_COMMON, **_LATENT},
    "glm_moe_dsa": {**_COMMON, **_SPARSE, "indexer_types": ["full", "shared"]},
    "deepseek_v32": {**_COMMON, **_SPARSE},
    "qwen3_5_moe_text": {
        **{key: value for key, value in _COMMON.items() if key != "intermediate_size"},
        **_EXPERTS,
        "num_experts": 4,
        "head_dim": 16,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "qwen3_vl_moe": {
        "text_config": {**_COMMON, **_EXPERTS, "num_experts": 4, "head_dim": 8},
        "vision_config": {**_VISION, "deepstack_visual_indexes": [0]},
        "image_token_id": IMAGE,
        "vision_start_token_id": VISION_START,
    },
    "glm5_next": {
        "text_config": {
            **_COMMON,
            **_SPARSE,
            **_GLM5_LAYERS,
            "qk_rope_head_dim": 0,
            "linear_attn_config": _GLM5_LINEAR,
        },
        "vision_config": {**_VISION, "projection_intermediate_size": 16, "patch_size": 16},
        "image_token_id": IMAGE,
    },
}
_GROUPED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_DEEP = {
    "llama": _SETTINGS["llama"],
    "qwen2": {**_COMMON, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": {**_COMMON, "head_dim": 16},
    "qwen3_moe": {**_SETTINGS["qwen3_moe"], "num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": {
        **_SETTINGS["deepseek_v3"],
        **_GROUPED,
        "rms_norm_eps": 1e-3,
        "max_position_embeddings": 32,
        "rope_parameters": {**_YARN, "mscale_all_dim": 1.0, "rope_theta": 1e4},
    },
    "glm4_moe": {**_COMMON, **_EXPERTS, **_GROUPED, "head_dim": 8, "attention_bias": True, "use_qk_norm": True},
}
"""As `deep-FAMILY`: four layers for a pipeline, with each option that Megatron's layers must follow."""
MIXTURES = [name for name in _SETTINGS if name not in ("llama", "mistral", "qwen2")]


def _loader(config):
    return (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "vision_config")
        else transformers.AutoModelForCausalLM
    )


def is_known(family):
    """The lowest transformers that yeto admits has no glm5_next."""
    return family != "glm5_next" or family in transformers.CONFIG_MAPPING


def has_adapters():
    """With an older transformers in the tests' own environment, the adapted families train unpacked."""
    return series(transformers.__version__) >= ADAPTERS_TRANSFORMERS


def need_family(family):
    if not is_known(family):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")


def save_tiny(family, folder, **text_settings):
    need_family(family)
    torch.manual_seed(0)
    name = family.removeprefix("deep-")
    settings = _SETTINGS[name] if name == family else _DEEP[name] | {"num_hidden_layers": 4}
    if text_settings:
        settings = settings | {"text_config": settings["text_config"] | text_settings}
    config = transformers.AutoConfig.for_model(name, **settings)
    model = _loader(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith(("bias", "gate.weight")):  # they start as constants, which hide mistakes
                parameter += torch.randn_like(parameter) * 0.2
    model.bfloat16().save_pretrained(folder, max_shard_size="20kB")
    return save_tokenizer(folder)


def save_tokenizer(folder):
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", "<unk>", *_CHARACTERS])}
    characters = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "<s>{% for message in messages %}{{ message.content }}{% endfor %}="
    tokenizer.save_pretrained(folder)
    return folder


def load_reference(folder, dtype=torch.float32):
    """By transformers alone."""
    config = transformers.AutoConfig.from_pretrained(folder)
    return _loader(config).from_pretrained(folder, dtype=dtype, experts_implementation="eager").eval()


def tensors_of(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def rewrite(source, folder, change=lambda tensors: tensors, **config):
    """A copy in one file, with its tensors and config changed."""
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in change(tensors_of(source)).items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    for file in [*source.glob("tokenizer*"), *source.glob("*.jinja")]:
        (folder / file.name).write_bytes(file.read_bytes())
    return folder


def reference_grid(weight, bits):
    weight, limit = weight.bfloat16(), 2 ** (bits - 1)
    scale = weight.abs().amax(-1, keepdim=True) / (limit - 0.5)
    scale = torch.where(scale == 0, torch.finfo(torch.bfloat16).eps, scale)
    return torch.round(weight.float() / scale.float()).clamp(-limit, limit - 1).to(torch.int8), scale
