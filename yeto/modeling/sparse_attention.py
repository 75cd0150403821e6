"""Sparse latent attention over a packed row, in blocks of queries. Nothing here grows with the square of its length.

An indexer scores pools of neighbouring keys, and each query attends to the tokens of its best pools. Under sequence
parallelism a rank keeps its own queries, and only the short keys go round.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from yeto.modeling.attention import Row
from yeto.modeling.rows import on_device

BLOCK_ELEMENTS = 1 << 28
"""The size of a block's gathered keys, and of its indexer's scores."""


class Selection(NamedTuple):
    budget: int
    """The tokens that a query may select."""
    pool: int = 1
    """The tokens in a pool."""
    sees_tail: bool = True
    """Whether a query also sees the tokens after its last whole pool."""

    def pools_per_query(self, row: Row) -> int:
        return min(self.budget, row.layout.longest) // self.pool


class IndexerStates(NamedTuple):
    queries: torch.Tensor
    """[own tokens, heads, size]"""
    head_weights: torch.Tensor
    """[own tokens, heads]"""
    keys: torch.Tensor
    """[own tokens, ...]"""
    pool_keys: Callable[[torch.Tensor], torch.Tensor]
    """From [pools, tokens in a pool, ...] to one key for each pool."""


def select_pools(states: IndexerStates, selection: Selection, row: Row) -> torch.Tensor:
    """For each own token, the numbers of its pools within its own sequence."""
    count = selection.pools_per_query(row)
    device = states.queries.device
    # A query with no more whole pools than that takes the first ones, and `_selected_tokens` drops those it can't see.
    pools = torch.arange(count, dtype=torch.int32, device=device).repeat(len(states.queries), 1)
    first_choosing_position = (count + 1) * selection.pool - 1
    if row.layout.longest <= first_choosing_position:
        return pools

    keys = row.all_tokens(states.keys)
    whole_pools = (row.layout.token_table[0, row.own] + 1) // selection.pool
    for segment in row.layout.segments:
        first_choosing = segment.tokens.start + max(0, first_choosing_position - len(segment.prefix))
        start = max(first_choosing, row.own.start) - row.own.start
        stop = min(segment.tokens.stop, row.own.stop) - row.own.start
        if start >= stop:
            continue
        sequence = segment.sequence
        in_pools = sequence[: len(sequence) - len(sequence) % selection.pool].reshape(-1, selection.pool)
        pooled_keys = states.pool_keys(keys[on_device(in_pools, device)]).float()
        pool_numbers = torch.arange(len(pooled_keys), device=device)
        block = max(1, BLOCK_ELEMENTS // (states.queries.shape[1] * len(pooled_keys)))
        for first in range(start, stop, block):
            queries = slice(first, min(first + block, stop))
            by_head = (states.queries[queries].float() @ pooled_keys.T).relu_()
            scores = torch.bmm(states.head_weights[queries, None], by_head)[:, 0]
            del by_head
            scores.masked_fill_(pool_numbers >= whole_pools[queries], -torch.inf)
            pools[queries] = scores.topk(count).indices
    return pools


def _selected_tokens(pools: torch.Tensor, selection: Selection, row: Row) -> tuple[torch.Tensor, torch.Tensor]:
    """Each own token's keys as indexes into the row, and which of those count."""
    positions, prefix_lengths, prefix_starts, shifts = row.layout.token_table[:, row.own]
    pooled_tokens = (positions + 1) // selection.pool * selection.pool
    offsets = torch.arange(selection.pool, dtype=torch.int32, device=pools.device)
    places = (pools[..., None] * selection.pool + offsets).flatten(1)
    visible = places < pooled_tokens
    if selection.sees_tail and selection.pool > 1:
        tail = pooled_tokens + offsets[:-1]
        places = torch.cat([places, tail], dim=1)
        visible = torch.cat([visible, tail <= positions], dim=1)
    places = torch.minimum(places, positions)
    return places + torch.where(places < prefix_lengths, prefix_starts, shifts), visible


def _gather(latents: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return latents.index_select(0, tokens.flatten()).view(len(tokens), 1, -1, latents.shape[1])


def _attend(queries: torch.Tensor, keys: torch.Tensor, visible: torch.Tensor, scale: float) -> torch.Tensor:
    """Each token is a batch of its own, and its heads are that batch's queries, since they share their keys."""
    return scaled_dot_product_attention(queries[:, None], keys, keys, visible[:, None, None], scale=scale)[:, 0]


def _blocks(tokens: torch.Tensor, latents: torch.Tensor) -> list[slice]:
    size = max(1, BLOCK_ELEMENTS // (tokens.shape[1] * latents.shape[1]))
    return [slice(first, first + size) for first in range(0, len(tokens), size)]


class _GatheredAttention(torch.autograd.Function):
    """The gathered keys take megabytes a token, so the backward pass gathers each block again."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        latents: torch.Tensor,
        tokens: torch.Tensor,
        visible: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        ctx.save_for_backward(queries, latents, tokens, visible)
        ctx.scale = scale
        output = torch.empty_like(queries)
        for block in _blocks(tokens, latents):
            output[block] = _attend(queries[block], _gather(latents, tokens[block]), visible[block], scale)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None, None]:
        queries, latents, tokens, visible = (saved.detach() for saved in ctx.saved_tensors)
        by_queries = torch.empty_like(queries)
        by_latents = torch.zeros_like(latents, dtype=torch.float32)  # thousands of queries add to each
        for block in _blocks(tokens, latents):
            inputs = [queries[block].requires_grad_(), _gather(latents, tokens[block]).requires_grad_()]
            with torch.enable_grad():
                output = _attend(inputs[0], inputs[1], visible[block], ctx.scale)
            by_queries[block], by_keys = torch.autograd.grad(output, inputs, gradients[0][block])
            del inputs, output
            by_latents.index_add_(0, tokens[block].flatten(), by_keys.flatten(0, 2).float())
            del by_keys
        return by_queries, by_latents.to(latents.dtype), None, None, None


def attend_to_pools(
    queries: torch.Tensor, latents: torch.Tensor, pools: torch.Tensor, selection: Selection, scale: float, row: Row
) -> torch.Tensor:
    """Queries are [own tokens, heads, size]. Latents are [own tokens, size], and serve as both keys and values."""
    tokens, visible = _selected_tokens(pools, selection, row)
    all_latents = row.all_tokens(latents)
    output: torch.Tensor = _GatheredAttention.apply(queries, all_latents, tokens, visible, scale)  # type: ignore[no-untyped-call]
    return output
