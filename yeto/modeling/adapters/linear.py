"""The linear attention of GLM-5.3, Qwen3-Next and Qwen3.5."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear, softplus

from yeto.modeling.attention.linear import convolve_own_heads, delta_rule_over_row
from yeto.modeling.attention.packed import AttentionRow
from yeto.modeling.kernels.delta_rule import DeltaInputs
from yeto.modeling.kernels.stretches import Stretch, Tensors, fused
from yeto.modeling.recompute import recomputed


@functools.cache
def _log_decay(lower_bound: float | None) -> Stretch:
    def log_decay(logits: torch.Tensor, bias: torch.Tensor, rate: torch.Tensor) -> Tensors:
        """Logits are [tokens, heads, size], and the others [heads, size]."""
        biased = logits.float() + bias
        if lower_bound is None:
            return (-rate * softplus(biased),)
        return ((rate * biased).sigmoid() * lower_bound,)

    return Stretch("forget gate", log_decay, weights=2)


def _glm_log_decay(gate: Any, narrow: torch.Tensor, row: AttentionRow) -> torch.Tensor:
    own_heads = row.own_heads(gate.num_heads)
    widening = gate.f_b_proj.weight.unflatten(0, (gate.num_heads, -1))[own_heads]
    logits = linear(narrow, widening.flatten(0, 1)).unflatten(1, widening.shape[:2])
    bias = gate.dt_bias.float().view(gate.num_heads, -1)[own_heads]
    rate = gate.A_log.float()[own_heads, None].exp().expand_as(bias)
    return fused(row.kernels.fuser, _log_decay(gate.safe_gate_lower_bound), logits, bias, rate)[0]


def _keeping_little(row: AttentionRow, function: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """Plain operators would keep FP32 copies, so they are recomputed. A fused stretch keeps only its inputs anyway."""
    return function(*arguments) if row.kernels.fuser else recomputed(function, *arguments)


def glm_delta_attention(layer: Any, hidden_states: torch.Tensor, *, attend: AttentionRow, **_: Any) -> torch.Tensor:
    hidden = hidden_states.squeeze(0)
    by_head = (len(hidden), layer.num_heads, -1)
    projections = zip((layer.q_proj, layer.k_proj, layer.v_proj), layer.conv1d.weight.chunk(3), strict=True)
    query, key, value = (
        convolve_own_heads(project(hidden).view(by_head), weight, attend) for project, weight in projections
    )

    # Only the forget gate's narrow middle goes round, and each rank widens it for its own heads.
    narrow = attend.all_tokens(layer.forget_gate.f_a_proj(hidden))
    log_decay = _keeping_little(attend, _glm_log_decay, layer.forget_gate, narrow, attend)
    beta = attend.split_by_heads(layer.b_proj(hidden).sigmoid().view(by_head))

    output = attend.split_by_tokens(delta_rule_over_row(DeltaInputs(query, key, value, log_decay, beta), attend))
    output_gate = layer.g_b_proj(layer.g_a_proj(hidden)).view(by_head)
    projected: torch.Tensor = layer.o_proj(_keeping_little(attend, layer.o_norm, output, output_gate).flatten(1))
    return projected[None]


def qwen_gated_delta_net(layer: Any, hidden_states: torch.Tensor, *, attend: AttentionRow, **_: Any) -> torch.Tensor:
    hidden = hidden_states.squeeze(0)
    projections = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
    return _gated_delta_net(layer, attend, *(project(hidden) for project in projections))


def qwen_next_gated_delta_net(
    layer: Any, hidden_states: torch.Tensor, *, attend: AttentionRow, **_: Any
) -> torch.Tensor:
    """Qwen3-Next's projections are fused, and ordered by head."""
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states))
    query, key, value, *gates = (part.squeeze(0).flatten(1) for part in parts)
    return _gated_delta_net(layer, attend, torch.cat([query, key, value], dim=1), *gates)


def _gated_delta_net(
    layer: Any,
    attend: AttentionRow,
    states: torch.Tensor,
    output_gate: torch.Tensor,
    beta_logits: torch.Tensor,
    decay_logits: torch.Tensor,
) -> torch.Tensor:
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    sizes = [layer.head_k_dim, layer.head_k_dim, layer.head_v_dim]
    parts = zip(states.split(widths, dim=1), layer.conv1d.weight.split(widths), sizes, strict=True)
    query, key, value = (
        convolve_own_heads(part.unflatten(1, (-1, size)), weight, attend) for part, weight, size in parts
    )
    value_heads_per_key = layer.num_v_heads // layer.num_k_heads
    query = query.repeat_interleave(value_heads_per_key, dim=1)
    key = key.repeat_interleave(value_heads_per_key, dim=1)

    own_log_decay = -layer.A_log.float().exp() * softplus(decay_logits.float() + layer.dt_bias)
    log_decay = attend.split_by_heads(own_log_decay[..., None])
    beta = attend.split_by_heads(beta_logits.sigmoid()[..., None])

    output = attend.split_by_tokens(delta_rule_over_row(DeltaInputs(query, key, value, log_decay, beta), attend))
    normed = _keeping_little(attend, layer.norm, output.flatten(0, 1), output_gate.reshape(-1, layer.head_v_dim))
    projected: torch.Tensor = layer.out_proj(normed.view(len(states), -1))
    return projected[None]
