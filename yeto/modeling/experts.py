"""Routed experts, registered with transformers, that can round their activations as an int8 engine does."""

from typing import Any

import torch
from torch.nn.functional import linear

from yeto.modeling.grid import round_activations


def routers(model: Any) -> list[Any]:
    """The modules that choose experts: each stands beside them, and has a row of weights for each."""
    blocks = [module for module in model.modules() if hasattr(getattr(module, "experts", None), "gate_up_proj")]
    return [child for block in blocks for name, child in block.named_children() if name in ("gate", "router")]


def route_in_fp32(model: Any) -> None:
    """In BF16, near ties between experts would fall differently with each batch's shape."""
    for router in routers(model):
        router.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))


def stack_expert_rows(model: Any) -> None:
    """FSDP pads the first dimension to a multiple of the ranks. Counted in rows, and not in experts, that is little."""
    for module in model.modules():
        for name in ("gate_up_proj", "down_proj"):
            fused = getattr(module, name, None)
            if isinstance(fused, torch.nn.Parameter):
                setattr(module, name, torch.nn.Parameter(fused.flatten(0, 1), fused.requires_grad))


def experts_forward(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    rounded = round_activations if getattr(experts, "rounds_activations", False) else torch.nn.Identity()
    order = chosen.flatten().argsort(stable=True)
    tokens = order // chosen.shape[-1]
    counts = torch.bincount(chosen.flatten(), minlength=experts.num_experts).tolist()
    gates_ups, downs = (
        fused.view(len(counts), -1, fused.shape[-1]) for fused in (experts.gate_up_proj, experts.down_proj)
    )
    inputs = rounded(hidden)[tokens].split(counts)
    # Unbinding builds one gradient for all experts. Indexing would build a full-sized one for each.
    outputs = [
        linear(rounded(experts._apply_gate(linear(rows, gate_up))), down)
        for rows, gate_up, down in zip(inputs, gates_ups.unbind(), downs.unbind(), strict=True)
        if len(rows)
    ]
    weighted = torch.cat(outputs).float() * weights.flatten()[order, None].float()
    return torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, tokens, weighted).to(hidden.dtype)
