"""A tiny random Qwen3-MoE with a job for it, in shapes that real engines take. It needs no torch and no download."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from yeto.quant.files.tensor_file import BF16, build_header

_HIDDEN = 256
_HEADS = 8
_HEAD = 128
_EXPERTS = 16
_WIDTH = 256
_LAYERS = 2
_VOCABULARY = 512
_END = "<|end|>"
_REWARD = "def score(solution_str, **_):\n    return sum(map(ord, solution_str)) % 7\n"


def _shapes() -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{part}_proj": (_HEADS * _HEAD, _HIDDEN) for part in "qkv"}
    layer |= {"self_attn.o_proj": (_HIDDEN, _HEADS * _HEAD), "self_attn.q_norm": (_HEAD,), "self_attn.k_norm": (_HEAD,)}
    layer |= {"input_layernorm": (_HIDDEN,), "post_attention_layernorm": (_HIDDEN,), "mlp.gate": (_EXPERTS, _HIDDEN)}
    for expert in range(_EXPERTS):
        layer |= {f"mlp.experts.{expert}.{part}_proj": (_WIDTH, _HIDDEN) for part in ("gate", "up")}
        layer[f"mlp.experts.{expert}.down_proj"] = (_HIDDEN, _WIDTH)
    shapes = {f"model.layers.{number}.{name}": shape for number in range(_LAYERS) for name, shape in layer.items()}
    shapes |= {
        "model.embed_tokens": (_VOCABULARY, _HIDDEN),
        "model.norm": (_HIDDEN,),
        "lm_head": (_VOCABULARY, _HIDDEN),
    }
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _write_model(folder: Path) -> None:
    folder.mkdir()
    shapes = _shapes()
    chance = np.random.RandomState(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(build_header((name, "BF16", shape) for name, shape in shapes.items())[0])
        for shape in shapes.values():
            file.write((chance.normal(0, shape[-1] ** -0.5, shape) + (len(shape) == 1)).astype(BF16).tobytes())
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "eos_token_id": 0,
    }
    config |= {"hidden_size": _HIDDEN, "num_hidden_layers": _LAYERS, "vocab_size": _VOCABULARY, "head_dim": _HEAD}
    config |= {"num_attention_heads": _HEADS, "num_key_value_heads": _HEADS, "max_position_embeddings": 1024}
    config |= {
        "num_experts": _EXPERTS,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": _WIDTH,
        "norm_topk_prob": True,
    }
    (folder / "config.json").write_text(
        json.dumps(config | {"intermediate_size": _WIDTH, "tie_word_embeddings": False})
    )
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [_END, *letters, *(f"{letter}{letter}" for letter in letters)][:_VOCABULARY]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}="
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny_job(folder: Path, samplers: int, trainer: dict[str, object] | None = None) -> Path:
    """Returns the job file. Every sampler gets prompts in every step, and must take every release."""
    _write_model(folder / "model")
    (folder / "reward.py").write_text(_REWARD)
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{at} + 1", "answer": at}) + "\n" for at in range(99))
    )
    job = {"model": "model", "data": "rows.jsonl", "reward": "reward.py:score", "steps": 3, "optimizer": {"lr": 1e-3}}
    rollout = {"prompts_per_step": 4 * samplers, "answers_per_prompt": 4, "max_new_tokens": 16, "staleness": 0}
    others = {
        "trainer": trainer or {},
        "checkpoint": {"every": 2},
        "faults": {"max_restarts": 0},
        "validation": {"hold_out": samplers, "every": 1},
    }
    (folder / "job.yaml").write_text(json.dumps(job | {"rollout": rollout} | others))
    return folder / "job.yaml"
