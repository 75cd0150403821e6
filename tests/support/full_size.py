"""The architectures that yeto is built for, at their published sizes, and the pools that they are meant for."""

import json

GLM = {
    "model_type": "glm5_next",
    "text_config": {
        "model_type": "glm5_next_text",
        "num_hidden_layers": 45,
        "layer_types": ["deepseek_sparse_attention" if layer % 4 == 3 else "linear_attention" for layer in range(45)],
        "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
        "first_k_dense_replace": 3,
        "vocab_size": 154_880,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "n_routed_experts": 288,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 1,
        "topk_group": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_kpool": 4,
        "index_topk": 2048,
        "linear_attn_config": {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    },
    "vision_config": {"depth": 24, "hidden_size": 1024, "num_heads": 16, "out_hidden_size": 4096},
    "image_token_id": 154_854,
}
QWEN = {
    "model_type": "qwen3_vl_moe",
    "text_config": {
        "model_type": "qwen3_vl_moe_text",
        "num_hidden_layers": 48,
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    "image_token_id": 151_655,
}
QWEN_235B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 94,
    "max_position_embeddings": 40_960,
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
QWEN_HALF_B = {
    "model_type": "qwen2",
    "num_hidden_layers": 24,
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
PPU = {"family": "ppu", "card": "810E", "cards": 16}
ASCEND = {"family": "npu", "card": "910C", "cards": 16}


def write_site(folder, config, trainer_node, trainer_nodes, **job):
    """A model that has only its config, a job for it, and an inventory. Returns the inventory."""
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(config))
    (folder / "job.yaml").write_text(json.dumps({"model": "model", "data": "rows.jsonl", "reward": "gsm8k", **job}))
    nodes = [{"ssh": f"t{number}.invalid", "role": "trainer", **trainer_node} for number in range(trainer_nodes)]
    nodes += [{"ssh": f"s{number}.invalid", "role": "sampler", "island": "s", **ASCEND} for number in range(2)]
    inventory = {"store": "s3://unused", "defaults": {"host_memory_gib": 2048, "fabric": "roce"}, "nodes": nodes}
    (folder / "nodes.yaml").write_text(json.dumps(inventory))
    return folder / "nodes.yaml"
