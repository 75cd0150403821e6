"""The losses, by verl's arithmetic. Tensors in and out, with a value for each token. `owners` names its answer."""

import torch

from yeto.config.algorithm import Aggregation, KlEstimator

LOG_RATIO_LIMIT = 20.0


def over_answer(values: torch.Tensor, owners: torch.Tensor, reduce: str = "sum") -> torch.Tensor:
    """For each token, the `sum`, `mean` or `amax` over its answer."""
    return torch.zeros_like(values).scatter_reduce(0, owners, values, reduce, include_self=False)[owners]


def token_ratio(logprobs: torch.Tensor, old_logprobs: torch.Tensor) -> torch.Tensor:
    return (logprobs - old_logprobs).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def sequence_ratio(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, mask: torch.Tensor, owners: torch.Tensor
) -> torch.Tensor:
    """GSPO's: the answer's geometric mean in value, with each token's own gradient."""
    mean = over_answer((logprobs.detach() - old_logprobs) * mask, owners) / over_answer(mask, owners).clamp(min=1)
    return (logprobs - logprobs.detach() + mean).clamp(max=10).exp()


def clipped_policy_loss(
    ratio: torch.Tensor,
    advantages: torch.Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = 3.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The loss, where the clip acts, and where the dual clip does."""
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.maximum(plain, clipped)
    bounded = (advantages < 0) & (loss > -advantages * (dual_clip or 0)) & (dual_clip is not None)
    return torch.where(bounded, -advantages * (dual_clip or 0), loss), clipped > plain, bounded


def low_variance_kl(logprobs: torch.Tensor, other_logprobs: torch.Tensor) -> torch.Tensor:
    """The k3 estimate of KL(policy, other), for tokens that the policy sampled."""
    gap = (other_logprobs - logprobs).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return (gap.exp() - gap - 1).clamp(-10, 10)


def kl_estimate(logprobs: torch.Tensor, reference: torch.Tensor, estimator: KlEstimator) -> torch.Tensor:
    gap = logprobs - reference
    squared = gap.square() / 2
    by_name = {"kl": gap, "k1": gap, "abs": gap.abs(), "mse": squared, "k2": squared}
    name = estimator.removesuffix("+")
    value = by_name[name] if name in by_name else low_variance_kl(logprobs, reference)
    return squared - squared.detach() + value.detach() if estimator.endswith("+") else value


def token_share(
    mode: Aggregation, own_tokens: torch.Tensor, step_tokens: float, step_answers: int, max_tokens: int
) -> torch.Tensor | float:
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
