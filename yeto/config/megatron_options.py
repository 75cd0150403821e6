"""`trainer.megatron_options`: the settings that cannot be passed on, since yeto computes or plans otherwise."""

import re
from typing import Any

_REFUSED = {
    "is set by the layout. Use trainer.pipeline_parallel, stage_layers, expert_parallel or sequence_parallel": (
        r".*_parallel(_size|_sizes|_layout|_algo)?|context_parallel_.*|num_layers_in_.*|account_for_.*|tp_.*"
        r"|.*virtual_(pipeline|stages).*|noop_layers|pipeline_num_transformer_layers|schedules_method"
        r"|moe_(extended_tp|tp_extend_ep|token_dispatcher_type)|variable_seq_lengths|automated_pipeline.*"
        r"|auto_settings.*|dist_train|layerzero.*|fsdp2_.*|use_ascend_(mc2|coc)|unaligned_linear"
    ),
    "would change the model, which is taken from its config.json. Remove it": (
        r"num_(layers|attention_heads|query_groups|moe_experts)|.*hidden_size|kv_channels|.*_head_dim|.*_lora_rank"
        r"|normalization|layernorm_.*|.*_dropout|add_(bias_linear|qkv_bias)|gated_linear_unit|activation_func.*"
        r"|glu_linear_offset|qk_.*|apply_residual_connection_post_layernorm|apply_query_key_layer_scaling"
        r"|softmax_(scale|type)|window_.*|rotary_.*|rope_.*|no_rope_freq|mscale.*|attention_output_gate|mtp_.*"
        r"|multi_(head_)?latent_attention|cache_mla_latents|experimental_attention_variant|n_shared_experts"
        r"|moe_(layer_freq|latent_size|apply_probs_on_input|shared_expert_(gate|intermediate_size))"
    ),
    "would route or drop tokens otherwise than the samplers do. Remove it": (
        r"moe_router_.*|moe_(expert_capacity_factor|pad_expert_input_to_capacity|token_drop.*|input_jitter_eps)"
        r"|moe_enable_routing_replay|balanced_moe_.*|enable_(fine_grained_)?expert_placement"
    ),
    "would change the loss, which is the algorithm's. Remove it": (
        r"moe_(aux|z)_loss_coeff|calculate_per_token_loss|(grad_scale|finalize_model_grads|.*_sync)_func"
    ),
    "would change the precision, which follows the samplers' formats. Remove it": (
        r"fp(4|8|16).*|bf16|(params|pipeline|autocast)_dtype|enable_autocast|fp32_residual_connection"
        r"|use_kitchen.*|quant_.*"
    ),
    "would put gradients or state where yeto's optimizer does not look. Use `optimizer` and trainer.offload": (
        r"(gemm_)?gradient_accumulation_fusion|(delay|defer_embedding)_wgrad_compute|overlap_moe_expert_parallel_comm"
        r"|moe_(alltoall_overlap_comm|allgather_overlap_comm|fb_overlap|zero_memory.*)|.*optimizer.*|reuse_fp32_param"
        r"|cpu_offloading.*|swap_.*|smart_swap|fine_grained_activation_offloading|offload_modules"
    ),
    "is yeto's, which repeats the first pass's experts. Use trainer.recomputed_layers": (
        r"(enable_)?recompute_.*|moe_layer_recompute|distribute_saved_activations"
    ),
    "would build the layers otherwise than yeto fills and calls them. Remove it": (
        r"perform_initialization|init_model_with_meta_device|moe_(use_legacy_)?grouped_gemm|transformer_impl"
        r"|.*cuda_graph.*|use_inference_optimized_layers|deallocate_pipeline_outputs"
    ),
}


def with_plain_names(options: dict[str, Any]) -> dict[str, Any]:
    """The vendors' scripts spell `use_fused_swiglu` as `--use-fused-swiglu`."""
    return {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}


def refused_option(options: dict[str, Any]) -> str | None:
    """Why the first that contradicts yeto cannot be passed on."""
    for name in with_plain_names(options):
        for reason, pattern in _REFUSED.items():
            if re.fullmatch(pattern, name):
                return f"has {name}, which {reason}."
    return None
