"""The linear attention of GLM-5.3 and Qwen3.5."""

from typing import Any

import torch
from torch.nn.functional import linear, softplus

from yeto.modeling.attention import Row
from yeto.modeling.kernels.delta_rule import DeltaInputs
from yeto.modeling.linear_attention import convolve_own_heads, delta_rule_over_row
from yeto.modeling.recompute import recomputed


def _glm_log_decay(gate: Any, narrow: torch.Tensor, own_heads: slice) -> torch.Tensor:
    widening = gate.f_b_proj.weight.unflatten(0, (gate.num_heads, -1))[own_heads]
    logits = linear(narrow, widening.flatten(0, 1)).unflatten(1, widening.shape[:2])
    biased = logits.float() + gate.dt_bias.float().view(gate.num_heads, -1)[own_heads]
    rate = gate.A_log.float()[own_heads, None].exp()
    if gate.safe_gate_lower_bound is None:
        return torch.mul(-rate, softplus(biased))
    return torch.mul((rate * biased).sigmoid(), gate.safe_gate_lower_bound)


def glm_delta_attention(layer: Any, hidden_states: torch.Tensor, *, attend: Row, **_: Any) -> torch.Tensor:
    hidden = hidden_states[0]
    by_head = (len(hidden), layer.num_heads, -1)
    projections = zip((layer.q_proj, layer.k_proj, layer.v_proj), layer.conv1d.weight.chunk(3), strict=True)
    query, key, value = (
        convolve_own_heads(project(hidden).view(by_head), weight, attend) for project, weight in projections
    )

    # Only the forget gate's narrow middle goes round, and each rank widens it for its own heads.
    narrow = attend.all_tokens(layer.forget_gate.f_a_proj(hidden))
    log_decay = recomputed(_glm_log_decay, layer.forget_gate, narrow, attend.own_heads(layer.num_heads))
    beta = attend.split_by_heads(layer.b_proj(hidden).sigmoid().view(by_head))

    output = attend.split_by_tokens(delta_rule_over_row(DeltaInputs(query, key, value, log_decay, beta), attend))
    output_gate = layer.g_b_proj(layer.g_a_proj(hidden)).view(by_head)
    projected: torch.Tensor = layer.o_proj(recomputed(layer.o_norm, output, output_gate).flatten(1))
    return projected[None]


def qwen_gated_delta_net(layer: Any, hidden_states: torch.Tensor, *, attend: Row, **_: Any) -> torch.Tensor:
    hidden = hidden_states[0]
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    sizes = [layer.head_k_dim, layer.head_k_dim, layer.head_v_dim]
    parts = zip(layer.in_proj_qkv(hidden).split(widths, dim=1), layer.conv1d.weight.split(widths), sizes, strict=True)
    query, key, value = (
        convolve_own_heads(states.unflatten(1, (-1, size)), weight, attend) for states, weight, size in parts
    )
    value_heads_per_key = layer.num_v_heads // layer.num_k_heads
    query = query.repeat_interleave(value_heads_per_key, dim=1)
    key = key.repeat_interleave(value_heads_per_key, dim=1)

    own_log_decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    log_decay = attend.split_by_heads(own_log_decay[..., None])
    beta = attend.split_by_heads(layer.in_proj_b(hidden).sigmoid()[..., None])

    output = attend.split_by_tokens(delta_rule_over_row(DeltaInputs(query, key, value, log_decay, beta), attend))
    output_gate = layer.in_proj_z(hidden).view(-1, layer.head_v_dim)
    normed = recomputed(layer.norm, output.flatten(0, 1), output_gate)
    projected: torch.Tensor = layer.out_proj(normed.view(len(hidden), -1))
    return projected[None]
