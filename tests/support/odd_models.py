"""Tiny checkpoints whose configs mislead, bases in four bits, and a model that brings its own code."""

import json

import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models import save_tokenizer

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "initializer_range": 0.2, "vocab_size": 48}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_NEMOTRON = {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 16}
_NEMOTRON |= {"n_groups": 1, "ssm_state_size": 8, "chunk_size": 8}
_DENSE = {"n_routed_experts": None, "num_hidden_layers": 2}
_ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24, "moe_num_shared_experts": 1}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
CASES = {
    "recurrent": ("recurrent_gemma", {"lru_width": 32, "head_dim": 8, "block_types": ["recurrent", "attention"]}, {}),
    "convolution": ("lfm2", {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}, {"layer_types": None}),
    "mamba": ("nemotron_h", _NEMOTRON, _DENSE | {"time_step_limit": None}),
    "infinity": ("nemotron_h", _NEMOTRON, _DENSE),
    "scaled head": ("hyperclovax", {"logits_scaling": 0.25}, {}),
    "own head": ("llama", {"tie_word_embeddings": False}, {"tie_word_embeddings": True}),
    "ernie": ("ernie4_5_moe", _ERNIE | {"moe_layer_start_index": 1}, {}),
    "fused linears": ("phi3", {}, {}),
    "default soft cap": ("gemma2", {"head_dim": 8}, {"attn_logit_softcapping": None}),
    "default heads": (
        "llama",
        {"hidden_size": 64, "num_attention_heads": 32, "num_key_value_heads": 32},
        {"num_attention_heads": None},
    ),
    "gpt-oss": ("gpt_oss", _EXPERTS | {"intermediate_size": 64, "sliding_window": 4}, {}),
    "mixtral": ("mixtral", _EXPERTS, {}),
    "llama 4": ("llama4_text", _EXPERTS | {"intermediate_size_mlp": 48, "num_experts_per_tok": 1}, {}),
    "encoder": ("bert", {}, {}),
}
"""The model type, its settings, and what is then changed in config.json. None removes a key."""


def save_odd(case, folder):
    model_type, settings, edits = CASES[case]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text()) | edits
    kept = {key: value for key, value in saved.items() if key not in edits or value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return save_tokenizer(folder)


OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class HomemadeConfig(LlamaConfig):
    model_type = "homemade"


class Mixture(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = torch.nn.Linear(config.hidden_size, 16, bias=False)
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(16))

    def forward(self, hidden):
        weights, chosen = self.gate(hidden).softmax(-1).max(-1)
        output = torch.zeros_like(hidden)
        for number in chosen.unique().tolist():
            output[chosen == number] = self.experts[number](hidden[chosen == number])
        return output * weights[..., None]


class HomemadeForCausalLM(LlamaForCausalLM):
    config_class = HomemadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[-1].mlp = Mixture(config)
        self.post_init()

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = output.logits * 1.5
        return output
"""


def save_with_own_code(folder):
    """Its experts are a list, of which a pass uses only some."""
    folder.mkdir()
    (folder / "homemade.py").write_text(OWN_CODE)
    settings = SHAPE | {"model_type": "homemade", "architectures": ["HomemadeForCausalLM"]}
    settings["auto_map"] = {
        "AutoConfig": "homemade.HomemadeConfig",
        "AutoModelForCausalLM": "homemade.HomemadeForCausalLM",
    }
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True).bfloat16().save_pretrained(folder)
    return folder


def in_int4(tensors, plain):
    """As Kimi K2.5 has its experts. `plain` gets the values that they stand for."""
    packed = {}
    for name, tensor in tensors.items():
        plain[name] = tensor
        if ".experts." not in name:
            packed[name] = tensor
            continue
        codes = torch.randint(-8, 8, tensor.shape, dtype=torch.int8)
        scales = (torch.rand(len(tensor), tensor.shape[1] // 8) / 10).bfloat16()
        plain[name] = (codes.float() * scales.float().repeat_interleave(8, dim=1)).bfloat16()
        packed |= {
            f"{name}_packed": pack_to_int32(codes, 4),
            f"{name}_scale": scales,
            f"{name}_shape": torch.tensor(tensor.shape),
        }
    return packed


def in_mxfp4(tensors, plain):
    packed = {}
    for name, tensor in tensors.items():
        plain[name] = tensor
        if not name.endswith("_proj"):
            packed[name] = tensor
            continue
        experts, into, out = tensor.shape
        blocks = torch.randint(256, (experts, out, into // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return packed
