"""GLM-5.3's layer, whose residual is several streams [tokens, streams, hidden].

Each block reads a weighted sum of the streams. Its output is added to a blend of them. Whatever is as wide as the
streams is fused, and the few numbers that each token has for those weights take plain operators.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from yeto.modeling.head import fp32_product
from yeto.modeling.kernels.stretches import Fuser, Stretch, Tensors, fused

_LAYER = "Glm5NextTextDecoderLayer"


def _mean_square(streams: torch.Tensor) -> Tensors:
    # The streams pass through this stretch and the next, so that their gradients are added up within the kernels.
    return streams, streams.float().square().mean(-1, keepdim=True)


def _collapse(streams: torch.Tensor, shares: torch.Tensor) -> Tensors:
    return streams, (shares[..., None] * streams).sum(1).to(streams.dtype)


def _mix(streams: torch.Tensor, output: torch.Tensor, gates: torch.Tensor, mixing: torch.Tensor) -> Tensors:
    """`mixing` is [tokens, from, to]."""
    if torch.compiler.is_compiling():  # the compiler fuses a sum, and not a product of matrices
        mixed = (mixing.float()[..., None] * streams.float()[:, :, None]).sum(1).to(streams.dtype)
    else:
        mixed = mixing.mT @ streams
    return (gates[..., None] * output[:, None] + mixed,)


_MEAN_SQUARE = Stretch("streams' norm", _mean_square)
_COLLAPSE = Stretch("streams' sum", _collapse, gradients_apart=True)
_MIX = Stretch("streams' mixing", _mix, gradients_apart=True)


def _token_weights(connection: Any, logits: torch.Tensor) -> Tensors:
    """The streams' shares of the block's input, their gates for its output, and their mixing, all in FP32."""
    count = connection.hc_mult
    sizes = [count, count, count * count]
    terms = zip(logits.split(sizes, dim=1), connection.scale, connection.base.split(sizes), strict=True)
    shares, gates, mixing = (part * scale + base for part, scale, base in terms)
    epsilon = connection.hc_eps
    mixing = mixing.unflatten(1, (count, count)).softmax(2) + epsilon
    # Sinkhorn's rounds bring the sum of each column and each row close to 1. The softmax was the first for the rows.
    for dimension in [1, *[2, 1] * (connection.hc_sinkhorn_iters - 1)]:
        mixing = mixing / (mixing.sum(dimension, keepdim=True) + epsilon)
    return shares.sigmoid() + epsilon, 2 * gates.sigmoid(), mixing


def _around(
    block: Callable[[torch.Tensor], torch.Tensor], connection: Any, streams: torch.Tensor, fuser: Fuser
) -> torch.Tensor:
    flat, mean_square = fused(fuser, _MEAN_SQUARE, streams.flatten(1))
    # Scaling the product is the same as normalizing its input, and needs no FP32 copy of the streams.
    logits = fp32_product(flat.to(connection.fn.dtype), connection.fn)
    logits = logits * (mean_square + connection.input_norm.variance_epsilon).rsqrt()
    shares, gates, mixing = _token_weights(connection, logits)
    streams, collapsed = fused(fuser, _COLLAPSE, flat.view(streams.shape), shares)
    return fused(fuser, _MIX, streams, block(collapsed), gates.to(streams.dtype), mixing.to(streams.dtype))[0]


def _forward(layer: Any, fuser: Fuser, streams: torch.Tensor, **options: Any) -> tuple[torch.Tensor, Any]:
    if "attend" not in options:  # without a packed row, attention is the model's own and takes other arguments
        own: tuple[torch.Tensor, Any] = type(layer).forward(layer, streams, **options)
        return own
    selection = None

    def attend(hidden: torch.Tensor) -> torch.Tensor:
        nonlocal selection
        output = layer.self_attn(hidden_states=layer.input_layernorm(hidden[None]), **options)
        if isinstance(output, tuple):
            output, _, selection = output
        attended: torch.Tensor = output.squeeze(0)
        return attended

    def feed_forward(hidden: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = layer.mlp(layer.post_attention_layernorm(hidden[None]))
        return output.squeeze(0)

    streams = _around(attend, layer.attn_hc, streams.squeeze(0), fuser)
    streams = _around(feed_forward, layer.ffn_hc, streams, fuser)
    return torch.ops.aten._unsafe_view(streams, (1, *streams.shape)), selection  # FSDP warns of an ordinary view


def fuse_hyper_connections(layer: Any, fuser: Fuser) -> None:
    if type(layer).__name__ == _LAYER:
        layer.forward = functools.partial(_forward, layer, fuser)
