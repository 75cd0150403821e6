"""The sparse attention of GLM-5.3, GLM-5 and DeepSeek V3.2."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear

from yeto.modeling.attention.packed import AttentionRow
from yeto.modeling.attention.sparse import IndexerStates, Selection, attend_to_pools, select_pools
from yeto.modeling.recompute import remembered

Rotate = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""The rotary embedding of queries [tokens, heads, size] and keys [tokens, size]."""
Indexer = Callable[[Any, torch.Tensor, torch.Tensor], IndexerStates]
"""From the indexer's module, the layer's input and its low-rank queries."""


def _rotation(layer: Any, function_name: str, tables: tuple[torch.Tensor, torch.Tensor]) -> Rotate:
    apply = getattr(sys.modules[type(layer).__module__], function_name)

    def rotate(queries: torch.Tensor, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        queries, keys = apply(queries[None], keys[None, :, None], *tables, unsqueeze_dim=2)
        return queries[0], keys[0, :, 0]

    return rotate


def _head_weights(indexer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Without the indexer's constant factors, which change no ranking."""
    weights: torch.Tensor = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    return weights.float()


def _pooling_indexer(indexer: Any, hidden: torch.Tensor, low_rank_queries: torch.Tensor) -> IndexerStates:
    def pool_keys(keys_and_gates: torch.Tensor) -> torch.Tensor:
        keys, gates = keys_and_gates.unbind(2)
        weights = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(1)
        return torch.mul(weights.to(keys.dtype), keys).sum(1)

    queries = indexer.wq_b(low_rank_queries).view(len(hidden), indexer.n_heads, -1)
    keys = indexer.k_norm(indexer.wk(hidden))
    gates = linear(hidden, indexer.index_kpool_compress_gate)
    return IndexerStates(queries, _head_weights(indexer, hidden), torch.stack([keys, gates], dim=1), pool_keys)


def _token_indexer(rotate: Rotate, indexer: Any, hidden: torch.Tensor, low_rank_queries: torch.Tensor) -> IndexerStates:
    queries = indexer.wq_b(low_rank_queries).view(len(hidden), indexer.n_heads, -1)
    keys = indexer.k_norm(indexer.wk(hidden))
    rotary = slice(indexer.qk_rope_head_dim)
    queries[..., rotary], keys[..., rotary] = rotate(queries[..., rotary], keys[..., rotary])
    return IndexerStates(queries, _head_weights(indexer, hidden), keys, lambda pools: pools[:, 0])


def _latent_attention(
    layer: Any,
    hidden: torch.Tensor,
    row: AttentionRow,
    selection: Selection,
    indexer: Indexer,
    rotate: Rotate | None,
    shared_pools: torch.Tensor | None,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    """The output, no attention weights, and the selected pools for the layers that share them."""
    low_rank_queries = layer.q_a_layernorm(layer.q_a_proj(hidden))
    if layer.indexer is None:
        assert shared_pools is not None
        pools = shared_pools
    else:
        pools = remembered(lambda: select_pools(indexer(layer.indexer, hidden, low_rank_queries), selection, row))

    queries = layer.q_b_proj(low_rank_queries).view(len(hidden), layer.num_heads, -1)
    if rotate:
        queries, rotary_queries = queries.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], dim=-1)
    latents, rotary_keys = layer.kv_a_proj_with_mqa(hidden).split([layer.kv_lora_rank, layer.qk_rope_head_dim], dim=-1)
    latents = layer.kv_a_layernorm(latents)

    # As an engine does, move the keys' projection to the queries and the values' to the output. All heads then
    # read the same latents.
    by_head = layer.kv_b_proj.weight.view(layer.num_heads, -1, layer.kv_lora_rank)
    to_keys, to_values = by_head.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
    queries = torch.bmm(queries.transpose(0, 1), to_keys).transpose(0, 1)
    if rotate:
        rotary_queries, rotary_keys = rotate(rotary_queries, rotary_keys)
        queries = torch.cat([queries, rotary_queries], dim=-1)
        latents = torch.cat([latents, rotary_keys], dim=-1)

    mixed = attend_to_pools(queries, latents, pools, selection, layer.scaling, layer.kv_lora_rank, row)
    values = torch.bmm(mixed.transpose(0, 1), to_values.mT).transpose(0, 1)
    return layer.o_proj(values.flatten(1))[None], None, pools


def glm_pooled_attention(
    layer: Any,
    hidden_states: torch.Tensor,
    *,
    attend: AttentionRow,
    prev_topk_indices: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    config = layer.config
    selection = Selection(config.index_topk, config.index_kpool, config.index_kpool_always_select_tail)
    return _latent_attention(
        layer, hidden_states.squeeze(0), attend, selection, _pooling_indexer, None, prev_topk_indices
    )


def glm_token_attention(
    layer: Any,
    hidden_states: torch.Tensor,
    *,
    attend: AttentionRow,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    prev_topk_indices: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    rotate = _rotation(layer, "apply_rotary_pos_emb_interleave", position_embeddings)
    indexer = functools.partial(_token_indexer, rotate)
    selection = Selection(layer.config.index_topk)
    return _latent_attention(layer, hidden_states.squeeze(0), attend, selection, indexer, rotate, prev_topk_indices)


def deepseek_attention(
    layer: Any,
    hidden_states: torch.Tensor,
    *,
    attend: AttentionRow,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    **_: Any,
) -> tuple[torch.Tensor, None]:
    rotate = _rotation(layer, "apply_rotary_pos_emb_interleave", position_embeddings)
    indexer = functools.partial(_token_indexer, _rotation(layer, "apply_rotary_pos_emb", position_embeddings))
    selection = Selection(layer.config.index_topk)
    return _latent_attention(layer, hidden_states.squeeze(0), attend, selection, indexer, rotate, None)[:2]
