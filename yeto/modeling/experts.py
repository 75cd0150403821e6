"""Routed experts, registered with transformers, that can round their activations as an int8 engine does.

A module of experts may carry `rounds_activations`, a `grouped_product`, and a `dispatch` that sends rows to the ranks
that hold their experts.
"""

import functools
from typing import Any

import torch

from yeto.modeling.grid import round_activations
from yeto.modeling.kernels.grouped import plain_grouped_product


def expert_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(getattr(module, "gate_up_proj", None), torch.Tensor)]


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


class Permutation:
    """The order that sorts rows by their experts, and the way back."""

    def __init__(self, experts_of_rows: torch.Tensor) -> None:
        self.order = experts_of_rows.float().argsort(stable=True)  # Ascend sorts integers on its slow cores
        places = torch.arange(len(self.order), device=self.order.device)
        self.inverse = torch.empty_like(self.order).scatter_(0, self.order, places)

    def sort(self, rows: torch.Tensor, copies: int = 1) -> torch.Tensor:
        """Each row stands for `copies` neighbouring ones."""
        return _permute(rows, self.order, self.inverse, copies)

    def unsort(self, rows: torch.Tensor) -> torch.Tensor:
        return _permute(rows, self.inverse, self.order, 1)


class _Permute(torch.autograd.Function):
    """Its gradient is a gather too. Indexing's own would add rows atomically, in BF16 and in no fixed order."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, copies: int) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        gradient = gradients[0].index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            gradient = gradient.unflatten(0, (-1, ctx.copies)).sum(1)
        return gradient, None, None, None


def _permute(rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, copies: int) -> torch.Tensor:
    permuted: torch.Tensor = _Permute.apply(rows, order, inverse, copies)  # type: ignore[no-untyped-call]
    return permuted


def _apply_experts(experts: Any, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Rows are sorted by expert, and `counts` has an entry for each expert that this rank holds."""
    gate_up, down = (
        fused.view(len(counts), -1, fused.shape[-1]) for fused in (experts.gate_up_proj, experts.down_proj)
    )
    if not len(rows):  # the weights still need a gradient, or the other ranks would wait for it
        unused: torch.Tensor = experts._apply_gate(rows @ gate_up[0].T) @ down[0].T
        return unused
    multiply = getattr(experts, "grouped_product", plain_grouped_product)
    inner = experts._apply_gate(multiply(rows, gate_up, counts))
    if getattr(experts, "rounds_activations", False):
        inner = round_activations(inner, experts.activation_bits)
    return multiply(inner, down, counts)


def experts_forward(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if getattr(experts, "rounds_activations", False):
        hidden = round_activations(hidden, experts.activation_bits)
    experts_of_rows = chosen.flatten()
    permutation = Permutation(experts_of_rows)
    counts = experts_of_rows.new_zeros(experts.num_experts)
    counts.scatter_add_(0, experts_of_rows, torch.ones_like(experts_of_rows))  # bincount would wait for the card

    apply = functools.partial(_apply_experts, experts)
    dispatch = getattr(experts, "dispatch", None)
    rows = permutation.sort(hidden, copies=chosen.shape[-1])
    rows = dispatch(rows, counts, apply) if dispatch else apply(rows, counts)
    by_token = permutation.unsort(rows).view(*chosen.shape, -1)
    return (by_token * weights.to(hidden.dtype)[..., None]).sum(1)
