"""The architectures that yeto is built for, at their published sizes, and the pools that they are meant for."""

import json

from tools.published_models import CONFIGS

GLM = CONFIGS["GLM-5.3-Flash"]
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
