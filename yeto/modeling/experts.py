"""Routed experts, registered with transformers, that can round their activations as an int8 engine does."""

from typing import Any

import torch
from torch.nn.functional import linear

from yeto.modeling.grid import round_activations


def experts_forward(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    rounded = round_activations if getattr(experts, "rounds_activations", False) else torch.nn.Identity()
    order = chosen.flatten().argsort(stable=True)
    tokens = order // chosen.shape[-1]
    counts = torch.bincount(chosen.flatten(), minlength=len(experts.down_proj)).tolist()
    inputs = rounded(hidden)[tokens].split(counts)
    # Unbinding builds one gradient for all experts. Indexing would build a full-sized one for each.
    outputs = [
        linear(rounded(experts._apply_gate(linear(own, gate_up))), down)
        for own, gate_up, down in zip(inputs, experts.gate_up_proj.unbind(), experts.down_proj.unbind(), strict=True)
        if len(own)
    ]
    weighted = torch.cat(outputs).float() * weights.flatten()[order, None].float()
    return torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, tokens, weighted).to(hidden.dtype)
