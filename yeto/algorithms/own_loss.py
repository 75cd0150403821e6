"""A user's loss: `file.py:function`, which takes a value for each token and returns one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch

from yeto.algorithms.losses import LossInputs, LossOutput
from yeto.tasks.workers.function_worker import BadResult, call


@dataclass(frozen=True)
class OwnLoss:
    function: Callable[..., Any]

    def __call__(self, inputs: LossInputs) -> LossOutput:
        """The function may return its loss alone, or with a dict of metrics for each token."""
        result = call(self.function, vars(inputs))
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        for values in (loss, *(metrics.values() if isinstance(metrics, dict) else [metrics])):
            if not isinstance(values, torch.Tensor) or values.shape != inputs.log_probs.shape:
                got = f"a tensor of the shape {list(values.shape)}" if torch.is_tensor(values) else repr(values)[:80]
                raise BadResult(
                    f"it returned {got} for {len(inputs.log_probs)} tokens, and must return a value for each token. "
                    "yeto takes the mean"
                )
        return LossOutput(loss, {f"loss_extra/{name}": values for name, values in metrics.items()})


def try_loss(function: Callable[..., Any], has_reference: bool) -> None:
    """On made-up tokens, in a worker process."""
    known = [field.name for field in fields(LossInputs)]
    for parameter in inspect.signature(function).parameters.values():
        if (
            parameter.name not in known
            and parameter.default is parameter.empty
            and parameter.kind != parameter.VAR_KEYWORD
        ):
            raise BadResult(f"it takes {parameter.name!r}, and may take only {', '.join(known)}")
    old = torch.tensor([-0.7, -4.6, -0.4, -0.9, -3.9])
    log_probs = (old + torch.tensor([0.1, -0.1, 0.0, 0.3, -0.3])).requires_grad_()
    entropy = torch.ones(5, requires_grad=True)
    advantages = torch.tensor([1.0, 1.0, -1.0, -1.0, 0.0])
    answer_ids = torch.tensor([0, 0, 1, 1, 2])
    reference_log_probs = old - 0.2 if has_reference else None
    inputs = LossInputs(log_probs, old, old - 0.05, reference_log_probs, entropy, advantages, torch.ones(5), answer_ids)
    loss = OwnLoss(function)(inputs).loss
    if not loss.requires_grad:
        raise BadResult("its result has no gradient. Compute it from `log_probs` or `entropy`")
    loss.sum().backward()
    if not all(values.isfinite().all() for values in (loss, log_probs.grad, entropy.grad) if values is not None):
        raise BadResult("its result or its gradient is not finite")
