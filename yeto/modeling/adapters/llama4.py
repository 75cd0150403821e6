"""Llama 4's experts. Its own code runs every expert on every token, and weights a token before its expert."""

import functools
from typing import Any

import torch
from torch.nn.functional import linear

from yeto.modeling.moe.experts import experts_forward


def _route(router: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    logits = linear(hidden, router.weight)
    scores, chosen = logits.topk(router.top_k, dim=-1)
    return logits, scores.sigmoid(), chosen


def _apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return torch.mul(up, experts.act_fn(gate))


def _mix(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = hidden.reshape(-1, block.hidden_dim)
    logits, weights, chosen = block.router(hidden)
    return block.shared_expert(hidden) + block.experts(hidden, chosen, weights), logits


def adapt_llama4(model: Any) -> None:
    """Give its experts the interface that the other families' have."""
    for block in model.modules():
        if type(block).__name__ != "Llama4TextMoe":
            continue
        experts = block.experts
        experts.has_gate = True
        experts.is_transposed = True
        experts.weights_inputs = True
        experts._apply_gate = functools.partial(_apply_gate, experts)
        experts.forward = functools.partial(experts_forward, experts)
        block.router.forward = functools.partial(_route, block.router)
        block.forward = functools.partial(_mix, block)
