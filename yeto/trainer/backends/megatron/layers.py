"""One of Megatron's layers, built after one of transformers'.

Two parts are not Megatron's. Attention is yeto's, since a packed row's answers share their prompt. The router is the
model's own, so it chooses as in a sampler and takes a sampler's choices.
"""

from typing import Any, NamedTuple

import torch

from yeto.modeling.attention.packed import Attend
from yeto.modeling.moe.experts import routed_blocks
from yeto.trainer.backends.megatron.config import has_latent_attention
from yeto.trainer.backends.megatron.runtime import Layers


class RowInputs(NamedTuple):
    """What every layer needs of a micro-batch. It passes through Megatron in the place of a mask."""

    attend: Attend
    cos: torch.Tensor
    sin: torch.Tensor
    """[tokens, 1, 1, rotated size], from the model's own rotary tables."""
    routes: torch.Tensor | None


def _rotated(states: torch.Tensor, row: RowInputs, start: int) -> torch.Tensor:
    size = row.cos.shape[-1]
    before, part, after = states.split([start, size, states.shape[-1] - start - size], dim=-1)
    first_half, second_half = part.chunk(2, dim=-1)
    turned = part * row.cos + torch.cat([-second_half, first_half], dim=-1) * row.sin
    return torch.cat([before, turned, after], dim=-1) if size < states.shape[-1] else turned


class _PackedAttention(torch.nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def follow(self, original: Any) -> None:
        self._layer: int = original.layer_idx
        self._scale: float = original.scaling
        self._window: int | None = getattr(original, "sliding_window", None)
        self._first_rotated: int = getattr(original, "qk_nope_head_dim", 0)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: RowInputs, **_: Any
    ) -> torch.Tensor:
        """Megatron's states are [tokens, 1, heads, size]."""
        query = _rotated(query, row, self._first_rotated)
        key = _rotated(key, row, self._first_rotated)
        query, key, value = (states.permute(1, 2, 0, 3) for states in (query, key, value))
        output = row.attend(self._layer, query, key, value, self._scale, self._window)
        return output.permute(2, 0, 1, 3).flatten(2)


class _Router(torch.nn.Module):
    def __init__(self, gate: torch.nn.Module) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, hidden: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight of every expert for every token, and whether it is chosen."""
        logits, weights, chosen = self.gate(hidden)
        is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, weights), is_chosen


def _attention_spec(original: Any, provider: Any) -> Any:
    from megatron.core.transformer import attention, multi_latent_attention
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.spec_utils import ModuleSpec

    linear = provider.column_parallel_linear()
    common = {"core_attention": _PackedAttention, "linear_proj": provider.row_parallel_linear()}
    if has_latent_attention(original):
        module = multi_latent_attention.MLASelfAttention
        linears = {f"linear_{name}_proj": linear for name in ("q", "q_down", "q_up", "kv_down", "kv_up")}
        no_norms = {"q_layernorm": IdentityOp, "kv_layernorm": IdentityOp}  # they are put in afterwards
        parts = multi_latent_attention.MLASelfAttentionSubmodules(**common, **linears, **no_norms)
    else:
        module = attention.SelfAttention
        norm = provider.layer_norm(rms_norm=True, for_qk=True)
        norms = {"q_layernorm": norm, "k_layernorm": norm} if hasattr(original.self_attn, "q_norm") else {}
        parts = attention.SelfAttentionSubmodules(**common, **norms, linear_qkv=linear)
    return ModuleSpec(module=module, params={"attn_mask_type": AttnMaskType.causal}, submodules=parts)


def _follow_latent_attention(attention: Any, original: Any, provider: Any, place: torch.device) -> None:
    def no_angles(tokens: int, *_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(tokens, 1, 1, original.qk_rope_head_dim, device=place)

    # With no angle, Megatron's rotation only sorts the pairs into halves. Its positions are not a packed row's.
    attention.rotary_pos_emb.forward = no_angles
    norm = provider.layer_norm(rms_norm=True, for_qk=True)
    for name, own in (("q_layernorm", original.q_a_layernorm), ("kv_layernorm", original.kv_a_layernorm)):
        if own is not None:  # their epsilon is not the config's
            setattr(attention, name, norm(attention.config, len(own.weight), eps=own.variance_epsilon))


class Layer(torch.nn.Module):
    def __init__(self, original: Any, config: Any, layers: Layers, place: torch.device) -> None:
        """`original` is transformers' layer. Only its router has memory."""
        from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
        from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
        from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

        super().__init__()
        provider = layers.provider
        self._number: int = original.self_attn.layer_idx
        self.has_experts = bool(routed_blocks(original))
        experts = config.num_moe_experts if self.has_experts else None
        parts = TransformerLayerSubmodules(
            input_layernorm=provider.layer_norm(rms_norm=True),
            self_attention=_attention_spec(original, provider),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=provider.layer_norm(rms_norm=True),
            mlp=get_mlp_module_spec_for_backend(provider, num_experts=experts, moe_grouped_gemm=layers.groups_experts),
            mlp_bda=get_bias_dropout_add,
        )
        self.inner: Any = TransformerLayer(config, parts, layer_number=self._number + 1)
        self.inner.self_attention.core_attention.follow(original.self_attn)
        if has_latent_attention(original):
            _follow_latent_attention(self.inner.self_attention, original.self_attn, provider, place)
        self.inner.to(place, config.params_dtype)  # torch's own norms begin on the host
        if self.has_experts:
            self.inner.mlp.router = _Router(original.mlp.gate)

    def forward(self, hidden: torch.Tensor, *, row: RowInputs) -> torch.Tensor:
        if self.has_experts:  # set here, since other micro-batches pass before this one is recomputed
            self.inner.mlp.router.gate.forced_experts = None if row.routes is None else row.routes[:, self._number]
        output: torch.Tensor = self.inner(hidden, attention_mask=row)[0]
        return output
