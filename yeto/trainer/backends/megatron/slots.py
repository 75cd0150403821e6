"""Where the rows of each of transformers' parameters lie in Megatron's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_RENAMED = {
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "self_attn.o_proj": "self_attention.linear_proj",
    "self_attn.q_norm": "self_attention.q_layernorm",
    "self_attn.k_norm": "self_attention.k_layernorm",
    "self_attn.q_proj": "self_attention.linear_q_proj",
    "self_attn.q_a_proj": "self_attention.linear_q_down_proj",
    "self_attn.q_a_layernorm": "self_attention.q_layernorm",
    "self_attn.q_b_proj": "self_attention.linear_q_up_proj",
    "self_attn.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    "self_attn.kv_a_layernorm": "self_attention.kv_layernorm",
    "self_attn.kv_b_proj": "self_attention.linear_kv_up_proj",
    "mlp.gate": "mlp.router.gate",
    "mlp.down_proj": "mlp.linear_fc2",
    "mlp.shared_experts.down_proj": "mlp.shared_experts.linear_fc2",
}
_FUSED_ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_FUSED_HALVES = ("gate_proj", "up_proj")
_OF_EXPERTS = {"gate_up_proj": "linear_fc1", "down_proj": "linear_fc2"}


class Slot(NamedTuple):
    module: Any
    parameter: torch.Tensor
    select: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole
    """From the parameter, or its gradient, to a view of the part that is meant."""
    rows: slice = slice(None)
    """Of transformers' parameter, or of this rank's experts in it."""


def _attention_slot(attention: Any, which: int, kind: str) -> Slot:
    """Megatron's rows go by key-value head: its queries, its key and its value."""
    config = attention.config
    groups = config.num_query_groups
    sizes = [config.kv_channels * heads for heads in (config.num_attention_heads // groups, 1, 1)]
    start = sum(sizes[:which])

    def select(whole: torch.Tensor) -> torch.Tensor:
        return whole.view(groups, -1, *whole.shape[1:])[:, start : start + sizes[which]]

    return Slot(attention.linear_qkv, getattr(attention.linear_qkv, kind), select)


def _expert_slots(moe: Any, linear_name: str) -> list[Slot]:
    """Megatron's own experts are a module each. Transformer Engine and MindSpeed number the weights of one linear."""
    slots = []
    for number in range(moe.num_local_experts):
        if hasattr(moe.experts, "local_experts"):
            linear = getattr(moe.experts.local_experts[number], linear_name)
            weight = linear.weight
        else:
            linear = getattr(moe.experts, linear_name)
            weight = getattr(linear, f"weight{number}")
        slots.append(Slot(linear, weight, rows=slice(number * len(weight), (number + 1) * len(weight))))
    return slots


def slots_in(layer: Any, name: str) -> list[Slot]:
    """`layer` is Megatron's, and `name` that of a parameter within transformers' layer."""
    path, _, kind = name.rpartition(".")
    owner, _, own_name = path.rpartition(".")
    if path == "mlp.experts":
        return _expert_slots(layer.mlp, _OF_EXPERTS[kind])
    if path in _FUSED_ATTENTION and hasattr(layer.self_attention, "linear_qkv"):
        return [_attention_slot(layer.self_attention, _FUSED_ATTENTION.index(path), kind)]
    if own_name in _FUSED_HALVES:
        linear = layer.get_submodule(owner).linear_fc1
        return [Slot(linear, linear.weight, lambda whole: whole.chunk(2)[_FUSED_HALVES.index(own_name)])]
    module = layer.get_submodule(_RENAMED[path])
    return [Slot(module, getattr(module, kind))]
