"""GRPO with rollout correction, by verl's arithmetic. Tensors in, tensors out."""

import torch

from yeto.config.job import Aggregation

_LOG_RATIO_LIMIT = 20.0


def group_advantages(rewards: torch.Tensor, normalize: bool = True) -> torch.Tensor:
    """For one prompt's answers. A lone answer keeps its reward."""
    if len(rewards) == 1:
        return rewards / (1 + 1e-6) if normalize else rewards
    # Taken about the first reward, so that equal rewards give exactly 0 and no rounding error to divide by 1e-6.
    shifted = rewards - rewards[0]
    centred = shifted - shifted.mean()
    return centred / (shifted.std() + 1e-6) if normalize else centred


def _ratio(numerator: torch.Tensor, denominator: torch.Tensor) -> torch.Tensor:
    return (numerator - denominator).clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT).exp()


def clipped_policy_loss(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
) -> torch.Tensor:
    ratio = _ratio(logprobs, old_logprobs)
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)


def importance_weights(old_logprobs: torch.Tensor, sampler_logprobs: torch.Tensor, cap: float) -> torch.Tensor:
    """Token by token: a product over a long answer from a 4-bit sampler would be all but zero."""
    return _ratio(old_logprobs, sampler_logprobs).clamp(max=cap).detach()


def low_variance_kl(logprobs: torch.Tensor, other_logprobs: torch.Tensor) -> torch.Tensor:
    """The k3 estimate of KL(policy, other), for tokens that the policy sampled."""
    gap = (other_logprobs - logprobs).clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)
    return (gap.exp() - gap - 1).clamp(-10, 10)


def token_share(mode: Aggregation, own_tokens: int, step_tokens: int, step_answers: int, max_tokens: int) -> float:
    """What each token of an answer weighs in the loss. It uses the whole step's totals, so no split alters it."""
    match mode:
        case "token-mean":
            return 1 / max(step_tokens, 1)
        case "token-sum":
            return 1.0
        case "seq-mean-token-sum":
            return 1 / step_answers
        case "seq-mean-token-mean":
            return 1 / (step_answers * (own_tokens + 1e-8))
        case "seq-mean-token-sum-norm":
            return 1 / (step_answers * max_tokens)
