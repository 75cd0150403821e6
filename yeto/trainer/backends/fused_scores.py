"""Log-probs and entropies from logits [tokens, vocabulary], which are read once in each direction."""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from yeto.modeling.kernels.stretches import Fuser, Stretch, Tensors

_BLOCK = 1024
"""A kernel holds this many logits in registers, so finding their largest costs no second read."""
_LOWEST = -1e4
"""In the place of the minus infinity of a token that a model rules out, which would make 0 x infinity."""


def _block_sums(logits: torch.Tensor, scale: torch.Tensor) -> Tensors:
    """For each block of a row: the largest logit m, the sum of exp(x - m), and that of (x - m) exp(x - m)."""
    blocks = pad(logits.float() * scale, (0, -logits.shape[1] % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    largest = blocks.amax(-1).clamp(min=-1e30)
    shifted = (blocks - largest[..., None]).clamp(min=_LOWEST)
    return largest, shifted.exp().sum(-1), (shifted * shifted.exp()).sum(-1)


def _by_logits(logits: torch.Tensor, targets: torch.Tensor, by_token: torch.Tensor, scale: torch.Tensor) -> Tensors:
    log_total, entropy, by_logprob, by_entropy = by_token[..., None].unbind(1)
    logprobs = (logits.float() * scale - log_total).clamp(min=_LOWEST)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    pull = by_logprob + by_entropy * (logprobs + entropy)
    return (((is_target * by_logprob - logprobs.exp() * pull) * scale).to(logits.dtype),)


_BLOCK_SUMS = Stretch("head", _block_sums, weights=1)
_BY_LOGITS = Stretch("head, gradient", _by_logits, weights=1)


class Distribution(NamedTuple):
    """Each is [tokens], in FP32."""

    logprobs: torch.Tensor
    entropy: torch.Tensor
    log_total: torch.Tensor


def _scale(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """As a tensor, so that each temperature needs no kernel of its own."""
    return torch.full((1,), 1 / temperature, device=logits.device)


@torch.no_grad()
def distribution(fuser: Fuser, logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> Distribution:
    scale = _scale(logits, temperature)
    largest, totals, moments = fuser.run(_BLOCK_SUMS, logits, scale)
    log_total = (largest + totals.log()).logsumexp(1)
    shifts = largest - log_total[:, None]
    entropy = -(shifts.exp() * (moments + totals * shifts)).sum(1)
    return Distribution(logits.gather(1, targets[:, None])[:, 0].float() * scale - log_total, entropy, log_total)


class FusedScores(torch.autograd.Function):
    """Ties a `Distribution` to its logits. The result has two rows: the log-probs, and the entropies."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, targets: torch.Tensor, known: Distribution, temperature: float, fuser: Fuser
    ) -> torch.Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.others = (known, temperature, fuser)
        return torch.stack([known.logprobs, known.entropy])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        known, temperature, fuser = ctx.others
        by_token = torch.stack([known.log_total, known.entropy, *gradients[0]], dim=1)
        [by_logits] = fuser.run(_BY_LOGITS, logits, targets, by_token, _scale(logits, temperature))
        return by_logits, None, None, None, None
