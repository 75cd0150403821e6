"""Stand-ins for the vendors' libraries, with their signatures and their checks. They compute the slow, obvious way."""

import itertools
import sys
import types

import torch
from torch.nn.functional import pad, silu

CALLS = set()
"""The names of those that have been called."""


def _attend(query, key, value, query_ends, key_ends, scale, tokens_back):
    """Causal, aligned at the lower right."""
    assert query.dim() == key.dim() == value.dim() == 3 and query.shape[2] == key.shape[2] == value.shape[2] <= 256
    assert query.shape[1] % key.shape[1] == 0 and all(state.stride(-1) == 1 for state in (query, key, value))
    assert (query_ends[-1], key_ends[-1], len(query_ends)) == (len(query), len(key), len(key_ends))
    key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], dim=1) for state in (key, value))
    outputs = []
    for asking, seen in zip(itertools.pairwise([0, *query_ends]), itertools.pairwise([0, *key_ends]), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[slice(*asking)].float(), key[slice(*seen)].float()) * scale
        places = torch.arange(scores.shape[2])
        distance = places[-scores.shape[1] :, None] - places
        hidden = (distance < 0) | (distance > (tokens_back if tokens_back >= 0 else len(places)))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[slice(*seen)].float()))
    return torch.cat(outputs).to(query.dtype)


def _ends(offsets, longest=None):
    assert offsets.dtype == torch.int32 and offsets[0] == 0 and (offsets.diff() > 0).all()
    assert longest is None or (type(longest) is int and longest >= offsets.diff().max())
    return offsets[1:].tolist()


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    CALLS.add("varlen_attn")
    assert window_size[1] == 0 and (enable_gqa or query.shape[1] == key.shape[1])
    return _attend(query, key, value, _ends(cu_seq_q, max_q), _ends(cu_seq_k, max_k), scale, window_size[0])


def varlen_attn_of_torch_2_11(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    options = {"scale": scale, "window_size": window_size, "enable_gqa": True}
    return varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    CALLS.add("flash_attn_varlen_func")
    assert causal
    ends = _ends(cu_seqlens_q, max_seqlen_q), _ends(cu_seqlens_k, max_seqlen_k)
    return _attend(q, k, v, *ends, softmax_scale, window_size[0])


def _flash_attention_4(q, k, v, qv=None, *, window_size=(None, None), **options):
    left, _ = window_size
    return flash_attn_varlen_func(q, k, v, window_size=(-1 if left is None else left, 0), **options), None


_flash_attention_4.__name__ = "flash_attn_varlen_func"


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    atten_mask=None,
    scale=1.0,
    pre_tockens=2147483647,
    next_tockens=2147483647,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    CALLS.add("npu_fusion_attention")
    assert input_layout == "TND" and head_num == query.shape[1]
    assert atten_mask.dtype == torch.bool and atten_mask.equal(torch.ones(2048, 2048).triu(1).bool())
    assert all(type(end) is int and end > 0 for end in (*actual_seq_qlen, *actual_seq_kvlen))
    assert sparse_mode == 3 or (sparse_mode, next_tockens) == (4, 0)
    tokens_back = pre_tockens if sparse_mode == 4 else -1
    return _attend(query, key, value, actual_seq_qlen, actual_seq_kvlen, scale, tokens_back), None, None, None, 0, 0, 0


@torch.no_grad()
def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    """Like the real one, it has no gradient."""
    CALLS.add("npu_grouped_matmul")
    [left], [right] = x, weight
    assert group_list_type == 1 and group_list.dtype == torch.int64 and left.dtype == right.dtype
    counts = group_list.tolist()
    if group_type == 0:
        assert split_item == 2 and left.is_contiguous() and right.dim() == 3
        return [torch.cat([rows @ matrix for rows, matrix in zip(left.split(counts), right, strict=True)])]
    assert (group_type, split_item) == (2, 3) and left.T.is_contiguous() and right.is_contiguous()
    return [torch.stack([a @ b for a, b in zip(left.split(counts, dim=1), right.split(counts), strict=True)])]


def npu_rms_norm(self, gamma, epsilon=1e-6):
    CALLS.add("npu_rms_norm")
    assert self.dtype == gamma.dtype and self.shape[-gamma.dim() :] == gamma.shape
    inverse = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * inverse * gamma).to(self.dtype), inverse


def npu_swiglu(self, dim=-1):
    CALLS.add("npu_swiglu")
    gates, values = self.chunk(2, dim)
    return silu(gates) * values


def npu_rotary_mul(self, r1, r2):
    CALLS.add("npu_rotary_mul")
    assert self.dim() == r1.dim() == r2.dim() == 4 and self.shape[3] == r1.shape[3]
    first, second = self.chunk(2, -1)
    return self * r1 + torch.cat([-second, first], -1) * r2


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    CALLS.add("npu_moe_token_unpermute")
    assert sorted_indices.dtype == torch.int32 and sorted_indices.shape == (probs.numel(),) == permuted_tokens.shape[:1]
    return (permuted_tokens[sorted_indices.long()].view(*probs.shape, -1) * probs[..., None]).sum(1)


def causal_conv1d(x, weight=None, bias=None, activation=None, cu_seqlens=None):
    CALLS.add("causal_conv1d")
    assert x.dim() == 3 and len(x) == 1 and weight.shape[:-1] == x.shape[2:] and activation == "silu"
    assert _ends(cu_seqlens)[-1] == x.shape[1]
    width = weight.shape[1]
    windows = [pad(part, (0, 0, width - 1, 0)).unfold(0, width, 1) for part in x[0].split(cu_seqlens.diff().tolist())]
    return silu((torch.cat(windows).float() * weight).sum(-1)).to(x.dtype)[None], None


def _delta_rule(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens):
    """Token by token."""
    ends = _ends(cu_seqlens)
    assert len(q) == 1 and q.shape == k.shape and beta.shape == v.shape[:3] and ends[-1] == q.shape[1]
    assert use_qk_l2norm_in_kernel and q.dtype == k.dtype == v.dtype and (g <= 0).all()
    assert initial_state is None or (initial_state.dtype == torch.float32 and len(initial_state) == len(ends))
    query, key = (state[0].float() / (state[0].float().square().sum(-1, True) + 1e-6).sqrt() for state in (q, k))
    outputs = []
    last_states = []
    for number, span in enumerate(itertools.pairwise([0, *ends])):
        state = torch.zeros(*key.shape[1:], v.shape[3]) if initial_state is None else initial_state[number]
        for at in range(*span):
            state = state * g[0, at].exp()[..., None]
            surprise = v[0, at] - torch.einsum("hk,hkv->hv", key[at], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[0, at].float(), key[at], surprise)
            outputs.append(torch.einsum("hk,hkv->hv", query[at], state) * key.shape[2] ** -0.5)
        last_states.append(state)
    return torch.stack(outputs)[None].to(v.dtype), torch.stack(last_states) if output_final_state else None


def chunk_kda(
    q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    CALLS.add("chunk_kda")
    assert g.shape == k.shape
    return _delta_rule(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def chunk_gated_delta_rule(
    q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    CALLS.add("chunk_gated_delta_rule")
    assert g.shape == beta.shape
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    return _delta_rule(q, k, v, g[..., None], beta, *options)


_FLA = {
    "fla.modules.causal_conv1d": [causal_conv1d],
    "fla.ops.kda": [chunk_kda],
    "fla.ops.gated_delta_rule": [chunk_gated_delta_rule],
}
_ASCEND_STRETCHES = [npu_rms_norm, npu_swiglu, npu_rotary_mul, npu_moe_token_unpermute]
LIBRARIES = {
    "nvidia": {"torch.nn.attention.varlen": [varlen_attn], **_FLA},
    "hopper": {
        "torch.nn.attention.varlen": [varlen_attn],
        "flash_attn_interface": [flash_attn_varlen_func],
        "flash_attn.cute": [_flash_attention_4],
    },
    "ppu": {
        "torch.nn.attention.varlen": [],
        "flash_attn": [flash_attn_varlen_func],
        "fla.modules.conv": [causal_conv1d],
        "fla.ops.kda": [chunk_kda],
        "fla.ops.gated_delta_rule": [chunk_gated_delta_rule],
    },
    "ascend": {"torch_npu": [npu_fusion_attention, npu_grouped_matmul, *_ASCEND_STRETCHES], **_FLA},
}
DEVICE_TYPES = {"nvidia": "cuda", "ppu": "cuda", "ascend": "npu"}


def install(patch, vendor):
    """`patch` is a pytest MonkeyPatch."""
    CALLS.clear()
    for name, functions in LIBRARIES[vendor].items():
        module = types.ModuleType(name)
        vars(module).update({function.__name__: function for function in functions})
        patch.setitem(sys.modules, name, module)
