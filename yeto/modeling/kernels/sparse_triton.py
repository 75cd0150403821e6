"""Sparse latent attention in Triton. One program takes one query's heads, and reads its keys where they lie.

A latent is its value, and then the channels that carry its position. Each part is padded to a power of two.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# Triton reads a kernel's annotations itself.

from typing import Any

import torch
import triton
import triton.language as tl

_SMALLEST_TILE = 16
FORWARD_TILES = {"HEAD_TILE": 64, "KEY_TILE": 32, "num_warps": 8, "num_stages": 2}
BACKWARD_TILES = {"HEAD_TILE": 32, "KEY_TILE": 32, "num_warps": 8, "num_stages": 1}
"""The largest that fit Hopper's shared memory, and nearly its registers, at a value size of 512."""


@triton.jit
def _load_part(rows, is_row, START: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    channels = tl.arange(0, TILE)[None, :]
    return tl.load(rows[:, None] + START + channels, is_row[:, None] & (channels < SIZE), 0.0)


@triton.jit
def _store_part(rows, is_row, part, START: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    channels = tl.arange(0, TILE)[None, :]
    tl.store(rows[:, None] + START + channels, part, is_row[:, None] & (channels < SIZE))


@triton.jit
def _add_part(rows, is_row, part, START: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    channels = tl.arange(0, TILE)[None, :]
    tl.atomic_add(rows[:, None] + START + channels, part, is_row[:, None] & (channels < SIZE), sem="relaxed")


@triton.jit
def _product(left, right, total):
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit(do_not_specialize=["selected"])
def forward_kernel(
    queries,
    latents,
    tokens,
    visible,
    outputs,
    log_totals,
    scale,
    token_stride,
    head_stride,
    selected,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROTARY_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    is_head = heads < HEADS
    query_rows = queries + token * token_stride + heads * head_stride
    query = _load_part(query_rows, is_head, 0, VALUE, VALUE_TILE)
    if ROTARY > 0:
        rotary_query = _load_part(query_rows, is_head, VALUE, ROTARY, ROTARY_TILE)

    highest = tl.full([HEAD_TILE], -1e30, tl.float32)  # finite, since a whole tile may be hidden
    total = tl.zeros([HEAD_TILE], tl.float32)
    mixed = tl.zeros([HEAD_TILE, VALUE_TILE], tl.float32)
    for first in range(0, selected, KEY_TILE):
        places = first + tl.arange(0, KEY_TILE)
        is_seen = tl.load(visible + token * selected + places, places < selected, 0) != 0
        key_rows = latents + tl.load(tokens + token * selected + places, places < selected, 0) * (VALUE + ROTARY)
        values = _load_part(key_rows, is_seen, 0, VALUE, VALUE_TILE)
        scores = _product(query, tl.trans(values), None)
        if ROTARY > 0:
            scores = _product(rotary_query, tl.trans(_load_part(key_rows, is_seen, VALUE, ROTARY, ROTARY_TILE)), scores)
        scores = tl.where(is_seen[None, :], scores * scale, -float("inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        shrinking = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        total = total * shrinking + tl.sum(weights, 1)
        mixed = _product(weights, values, mixed * shrinking[:, None])
        highest = new_highest

    total = tl.where(total > 0, total, 1.0)  # a query that sees nothing gives zeros
    own = token * HEADS + heads
    _store_part(outputs + own * VALUE, is_head, mixed / total[:, None], 0, VALUE, VALUE_TILE)
    tl.store(log_totals + own, highest + tl.log(total), is_head)


@triton.jit(do_not_specialize=["selected"])
def backward_kernel(
    queries,
    latents,
    tokens,
    visible,
    outputs,
    log_totals,
    by_outputs,
    by_queries,
    by_latents,
    scale,
    token_stride,
    head_stride,
    selected,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROTARY_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    is_head = heads < HEADS
    own = token * HEADS + heads
    query_rows = queries + token * token_stride + heads * head_stride
    query = _load_part(query_rows, is_head, 0, VALUE, VALUE_TILE)
    by_output = _load_part(by_outputs + own * VALUE, is_head, 0, VALUE, VALUE_TILE)
    output = _load_part(outputs + own * VALUE, is_head, 0, VALUE, VALUE_TILE)
    mean_pull = tl.sum(output.to(tl.float32) * by_output.to(tl.float32), 1)
    log_total = tl.load(log_totals + own, is_head, 0.0)
    by_query = tl.zeros([HEAD_TILE, VALUE_TILE], tl.float32)
    if ROTARY > 0:
        rotary_query = _load_part(query_rows, is_head, VALUE, ROTARY, ROTARY_TILE)
        by_rotary_query = tl.zeros([HEAD_TILE, ROTARY_TILE], tl.float32)

    for first in range(0, selected, KEY_TILE):
        places = first + tl.arange(0, KEY_TILE)
        is_seen = tl.load(visible + token * selected + places, places < selected, 0) != 0
        starts = tl.load(tokens + token * selected + places, places < selected, 0) * (VALUE + ROTARY)
        values = _load_part(latents + starts, is_seen, 0, VALUE, VALUE_TILE)
        scores = _product(query, tl.trans(values), None)
        if ROTARY > 0:
            rotary_keys = _load_part(latents + starts, is_seen, VALUE, ROTARY, ROTARY_TILE)
            scores = _product(rotary_query, tl.trans(rotary_keys), scores)
        weights = tl.exp(tl.where(is_seen[None, :], scores * scale - log_total[:, None], -float("inf")))
        by_scores = weights * (_product(by_output, tl.trans(values), None) - mean_pull[:, None]) * scale

        by_query = _product(by_scores, values, by_query)
        by_values = _product(tl.trans(weights), by_output, _product(tl.trans(by_scores), query, None))
        _add_part(by_latents + starts, is_seen, by_values, 0, VALUE, VALUE_TILE)
        if ROTARY > 0:
            by_rotary_query = _product(by_scores, rotary_keys, by_rotary_query)
            by_rotary_keys = _product(tl.trans(by_scores), rotary_query, None)
            _add_part(by_latents + starts, is_seen, by_rotary_keys, VALUE, ROTARY, ROTARY_TILE)

    _store_part(by_queries + own * (VALUE + ROTARY), is_head, by_query, 0, VALUE, VALUE_TILE)
    if ROTARY > 0:
        _store_part(by_queries + own * (VALUE + ROTARY), is_head, by_rotary_query, VALUE, ROTARY, ROTARY_TILE)


def constants(heads: int, size: int, value_size: int, tiles: dict[str, int]) -> dict[str, int]:
    def padded(length: int) -> int:
        return max(_SMALLEST_TILE, int(triton.next_power_of_2(length)))

    rotary = size - value_size
    sizes = {"HEADS": heads, "VALUE": value_size, "ROTARY": rotary}
    padding = {"VALUE_TILE": padded(value_size), "ROTARY_TILE": padded(rotary)}
    return sizes | padding | tiles | {"HEAD_TILE": min(tiles["HEAD_TILE"], padded(heads))}


def _launch(kernel: Any, tiles: dict[str, int], scale: float, *tensors: torch.Tensor) -> None:
    queries, _, tokens, _, outputs, *_ = tensors
    count, heads, size = queries.shape
    fixed = constants(heads, size, outputs.shape[2], tiles)
    grid = (count, triton.cdiv(heads, fixed["HEAD_TILE"]))
    kernel[grid](*tensors, scale, queries.stride(0), queries.stride(1), tokens.shape[1], **fixed)


class TritonSparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        latents: torch.Tensor,
        tokens: torch.Tensor,
        visible: torch.Tensor,
        scale: float,
        value_size: int,
    ) -> torch.Tensor:
        if queries.stride(2) != 1:
            queries = queries.contiguous()
        outputs = queries.new_empty(*queries.shape[:2], value_size)
        log_totals = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        keys = (latents.contiguous(), tokens.contiguous(), visible.contiguous().view(torch.int8))
        _launch(forward_kernel, FORWARD_TILES, scale, queries, *keys, outputs, log_totals)
        ctx.save_for_backward(queries, *keys, outputs, log_totals)
        ctx.scale = scale
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        queries, latents = saved[:2]
        by_queries = queries.new_empty(queries.shape)
        by_latents = torch.zeros_like(latents, dtype=torch.float32)  # thousands of queries add to each
        _launch(backward_kernel, BACKWARD_TILES, ctx.scale, *saved, gradients[0].contiguous(), by_queries, by_latents)
        return by_queries, by_latents.to(latents.dtype), None, None, None, None
