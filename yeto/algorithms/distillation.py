"""On-policy distillation: the student samples, and each of its tokens is paid by how much the teacher prefers it."""

import torch

_LIMIT = 10.0


def teacher_advantages(log_probs: torch.Tensor, teacher_log_probs: torch.Tensor) -> torch.Tensor:
    """In a policy loss they give the reverse KL's gradient. k1 as a loss would give none, and k3 the forward KL's."""
    return (teacher_log_probs - log_probs.detach()).clamp(-_LIMIT, _LIMIT)
