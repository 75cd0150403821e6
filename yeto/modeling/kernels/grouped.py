"""Grouped products: each run of rows is multiplied by its own expert's matrix."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear

GroupedProduct = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From rows [n, in], weights [experts, out, in] and each expert's int64 count of rows, to [n, out]. n is not 0."""
_ALIGNMENT_BYTES = 16


def plain_grouped_product(rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The reference that the others are tried against. It waits for the card, and takes one call for each expert."""
    # Unbinding builds one gradient for all experts. Indexing would build a full-sized one for each.
    pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([linear(own_rows, matrix) for own_rows, matrix in pairs if len(own_rows)])


def torch_grouped_product(rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """One kernel on Hopper and Blackwell, and a loop inside torch elsewhere."""
    if any(size * weights.element_size() % _ALIGNMENT_BYTES for size in weights.shape[1:]):
        return plain_grouped_product(rows, weights, counts)
    multiply = getattr(torch.nn.functional, "grouped_mm", None) or torch._grouped_mm
    product: torch.Tensor = multiply(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return product


def _ascend_matmul(left: torch.Tensor, right: torch.Tensor, counts: torch.Tensor, **grouping: int) -> torch.Tensor:
    multiply = importlib.import_module("torch_npu").npu_grouped_matmul
    products: list[torch.Tensor] = multiply([left], [right], group_list=counts, group_list_type=1, **grouping)
    return products[0]


class _AscendGroupedProduct(torch.autograd.Function):
    """The vendor's call has no gradient of its own. Weights are [experts, in, out] here."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weights, counts)
        return _ascend_matmul(rows, weights, counts, group_type=0, split_item=2)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        rows, weights, counts = ctx.saved_tensors
        gradient = gradients[0].contiguous()
        by_rows = _ascend_matmul(gradient, weights.mT, counts, group_type=0, split_item=2)
        if not ctx.needs_input_grad[1]:
            return by_rows, None, None
        return by_rows, _ascend_matmul(rows.T, gradient, counts, group_type=2, split_item=3), None


def ascend_grouped_product(rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    product: torch.Tensor = _AscendGroupedProduct.apply(rows, weights.mT, counts)  # type: ignore[no-untyped-call]
    return product
