"""The same step in transformers' own code, as quick as a careful user would make it.

It has whole sequences with no padding, BF16 weights with FP32 masters, fused Adam, no recomputation, and logits for
the answers alone. Each answer has its own copy of the prompt.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tools.card_report.cases import Work
from tools.card_report.models import random_model
from yeto.modeling.devices import Device

_LOGIT_ROWS = 3840
_MOST_TOKENS = 12_000
"""Of one pass. With more, the plain arm of Qwen3-1.7B would not fit 80 GiB."""


def _logprobs(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def _add_to_master(master: torch.Tensor, parameter: torch.Tensor) -> None:
    master.grad += parameter.grad
    parameter.grad = None


def prepare(device: Device, config: dict[str, Any], arm: str, work: Work) -> tuple[Callable[[], None], dict[str, Any]]:
    """`arm` is plain, compiled or liger."""
    if arm == "liger":
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{config['model_type']}")(fused_linear_cross_entropy=False)
    model = random_model(config, device.place, attn_implementation="sdpa").train()
    parameters = list(model.parameters())
    masters = [parameter.detach().float() for parameter in parameters]
    for parameter, master in zip(parameters, masters, strict=True):
        master.grad = torch.zeros_like(master)
        parameter.register_post_accumulate_grad_hook(functools.partial(_add_to_master, master))
    optimizer = torch.optim.AdamW(masters, 1e-6, fused=True)
    for layer in model.model.layers if arm == "compiled" else ():
        layer.compile(dynamic=False)
    logprobs_of = _logprobs if arm == "plain" else torch.compile(_logprobs, dynamic=False)

    length = work.prompt_tokens + work.answer_tokens
    rows = torch.randint(2, config["vocab_size"], (work.prompts * work.answers, length), device=device.place)
    figures = {"rows_of_a_pass": min(len(rows), _MOST_TOKENS // length)}

    def learn(batch: torch.Tensor) -> None:
        hidden = model.model(input_ids=batch, use_cache=False).last_hidden_state
        hidden = hidden[:, work.prompt_tokens - 1 : -1].flatten(0, 1)
        cut = hidden.detach().requires_grad_()
        targets = batch[:, work.prompt_tokens :].flatten()
        for states, wanted in zip(cut.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
            logprobs = logprobs_of(states, model.lm_head.weight, wanted)
            ratios = (logprobs - logprobs.detach()).exp()
            (-ratios.sum() / rows.numel()).backward()
        hidden.backward(cut.grad)

    def step() -> None:
        try:
            for batch in rows.split(figures["rows_of_a_pass"]):
                learn(batch)
        except torch.OutOfMemoryError:
            if figures["rows_of_a_pass"] == 1:
                raise
        else:
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            with torch.no_grad():
                torch._foreach_copy_(parameters, masters)
            return
        figures["rows_of_a_pass"] //= 2
        step()

    return step, figures
