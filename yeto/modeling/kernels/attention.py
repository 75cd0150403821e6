"""The vendors' attention over sequences of varying length."""

import functools
import importlib
import inspect
from typing import Protocol

import torch

from yeto.modeling.attention.rows import Boundaries

_ASCEND_MASK_SIZE = 2048
_ASCEND_LOWER_RIGHT_CAUSAL = 3
_ASCEND_BAND = 4


class VarlenAttention(Protocol):
    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        queries: Boundaries,
        keys: Boundaries,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """States are [tokens, heads, size]. It is causal, and a sequence's last query stands at its last key."""


def torch_varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    queries: Boundaries,
    keys: Boundaries,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # torch 2.11 takes grouped heads unasked, and has no such argument.
    grouping = {"enable_gqa": True} if "enable_gqa" in inspect.signature(attend).parameters else {}
    output: torch.Tensor = attend(
        query,
        key,
        value,
        queries.offsets,
        keys.offsets,
        queries.longest,
        keys.longest,
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
        **grouping,
    )
    return output


def _flash_attention(module: str) -> VarlenAttention:
    """The versions share these arguments, and have a module each."""

    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        queries: Boundaries,
        keys: Boundaries,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        sliding = {} if window is None else {"window_size": (window - 1, 0)}
        results: torch.Tensor | tuple[torch.Tensor, ...] = importlib.import_module(module).flash_attn_varlen_func(
            query,
            key,
            value,
            cu_seqlens_q=queries.offsets,
            cu_seqlens_k=keys.offsets,
            max_seqlen_q=queries.longest,
            max_seqlen_k=keys.longest,
            softmax_scale=scale,
            causal=True,
            **sliding,
        )
        return results[0] if isinstance(results, tuple) else results  # version 4 adds its log-sum-exp

    return attend


flash_attention = _flash_attention("flash_attn")
"""Version 2, for an older torch and for the PPU's port."""
flash_attention_3 = _flash_attention("flash_attn_interface")
flash_attention_4 = _flash_attention("flash_attn.cute")


@functools.cache
def _ascend_mask(device: torch.device) -> torch.Tensor:
    """The causal mask that the operator wants, of one size whatever the sequences' lengths."""
    return torch.ones(_ASCEND_MASK_SIZE, _ASCEND_MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def ascend_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    queries: Boundaries,
    keys: Boundaries,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    mode = {"sparse_mode": _ASCEND_LOWER_RIGHT_CAUSAL}
    if window is not None:
        mode = {"sparse_mode": _ASCEND_BAND, "pre_tockens": window - 1, "next_tockens": 0}  # the vendor's spelling
    outputs: tuple[torch.Tensor, ...] = importlib.import_module("torch_npu").npu_fusion_attention(
        query,
        key,
        value,
        query.shape[1],
        input_layout="TND",
        atten_mask=_ascend_mask(query.device),
        scale=scale,
        actual_seq_qlen=queries.ends,
        actual_seq_kvlen=keys.ends,
        **mode,
    )
    return outputs[0]
