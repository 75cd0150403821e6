"""Megatron's config for a model. The sizes are read from transformers' own layers, which have every default applied."""

import dataclasses
import difflib
import functools
import warnings
from typing import Any

import torch

from yeto.errors import BadInput
from yeto.modeling.moe.experts import routed_blocks
from yeto.modeling.structure.parts import decoder_layers
from yeto.trainer.backends.megatron.runtime import Layers
from yeto.trainer.ranks import Ranks


def has_latent_attention(layer: Any) -> bool:
    return hasattr(layer.self_attn, "kv_a_proj_with_mqa")


def _attention_settings(layer: Any) -> dict[str, Any]:
    attention = layer.self_attn
    if has_latent_attention(layer):
        return {
            "q_lora_rank": attention.q_lora_rank,
            "kv_lora_rank": attention.kv_lora_rank,
            "qk_head_dim": attention.qk_nope_head_dim,
            "qk_pos_emb_head_dim": attention.qk_rope_head_dim,
            "v_head_dim": attention.v_head_dim,
            "kv_channels": attention.v_head_dim,
            "rope_type": "rope",
        }
    return {
        "kv_channels": attention.head_dim,
        "num_query_groups": attention.k_proj.out_features // attention.head_dim,
        "add_qkv_bias": attention.q_proj.bias is not None,
        "qk_layernorm": hasattr(attention, "q_norm"),
    }


def _expert_settings(model: Any, ranks: Ranks, groups_experts: bool) -> dict[str, Any]:
    moe = next((layer.mlp for layer in decoder_layers(model) if routed_blocks(layer)), None)
    if moe is None:
        return {}
    shared = getattr(moe, "shared_experts", None)
    return {
        "num_moe_experts": moe.experts.num_experts,
        "moe_router_topk": moe.gate.top_k,
        "moe_ffn_hidden_size": moe.experts.down_proj.shape[-1],
        "moe_shared_expert_intermediate_size": None if shared is None else shared.down_proj.in_features,
        "moe_grouped_gemm": groups_experts,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "moe_router_pre_softmax": True,  # its router is replaced, and with this it takes any number of experts a token
        "expert_model_parallel_size": ranks.experts,
    }


def _require_known(options: dict[str, Any], kind: Any) -> None:
    """MindSpeed's config takes any name, so a misspelt one would do nothing."""
    known = [field.name for field in dataclasses.fields(kind)]
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            raise BadInput(
                f"trainer.megatron_options has {name}, which neither Megatron nor a MindSpeed on the trainer knows. "
                + (f"Did you mean {near[0]}?" if near else "Remove it.")
            )


def megatron_config(model: Any, ranks: Ranks, layers: Layers) -> Any:
    """A config with no stages. yeto builds each stage's layers under their true numbers, in any count."""
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    first_layer = decoder_layers(model)[0]
    dtype = ranks.device.compute_dtype
    kind = MLATransformerConfig if has_latent_attention(first_layer) else TransformerConfig
    warnings.filterwarnings("ignore", "full scope is deprecated")  # of its own default
    configure = functools.partial(
        kind,
        num_layers=model.config.num_hidden_layers,
        hidden_size=model.config.hidden_size,
        ffn_hidden_size=model.config.intermediate_size,
        num_attention_heads=model.config.num_attention_heads,
        normalization="RMSNorm",
        layernorm_epsilon=model.config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the other takes no unequal lengths
        calculate_per_token_loss=True,  # or the schedule would divide the loss by the number of micro-batches
        **_attention_settings(first_layer),
        **_expert_settings(model, ranks, layers.groups_experts),
    )
    _require_known(layers.options, kind)
    try:
        return configure(**layers.options)
    except (AssertionError, ValueError) as error:
        raise BadInput(f"Megatron refuses its settings: {error}. Look at trainer.megatron_options.") from None
