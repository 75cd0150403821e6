"""Tries each vendor's fast calls on the device, and takes those that agree with the plain path."""

import dataclasses
import functools
from typing import Any

import torch

from yeto.families.attention import AttentionSizes
from yeto.modeling.devices import Device
from yeto.modeling.kernels import Kernels, attention, convolution, delta_rule, grouped, trials

_TOLERANCE = {torch.bfloat16: 0.03, torch.float32: 1e-4}
"""BF16 rounding gives relative errors of up to 0.01. A wrong mask or boundary gives over 0.1."""
_FUSED_ADAM = {"AdamW(fused=True)": True}
_LINEAR_ATTENTION: dict[str, dict[str, Any]] = {
    "convolution": {
        module: functools.partial(convolution.fla_convolution, module)
        for module in ("fla.modules.causal_conv1d", "fla.modules.conv")
    },
    "delta_rule": {"fla chunk kernels": delta_rule.fla_delta_rule},
}
FAST_CALLS: dict[str, dict[str, dict[str, Any]]] = {
    "cpu": {"grouped_product": {"torch grouped_mm": grouped.torch_grouped_product}, "fused_adam": _FUSED_ADAM},
    "cuda": {
        "attention": {"torch varlen_attn": attention.torch_varlen_attention, "flash_attn": attention.flash_attention},
        "grouped_product": {"torch grouped_mm": grouped.torch_grouped_product},
        "fused_adam": _FUSED_ADAM,
        **_LINEAR_ATTENTION,
    },
    "npu": {
        "attention": {"npu_fusion_attention": attention.ascend_attention},
        "grouped_product": {"npu_grouped_matmul": grouped.ascend_grouped_product},
        "fused_adam": _FUSED_ADAM,
        **_LINEAR_ATTENTION,
    },
}
"""By torch's name for the device, and the field of `Kernels`. The first call that agrees is taken."""


def _trials(sizes: AttentionSizes, has_experts: bool) -> dict[str, trials.Trial]:
    """Only of what the model uses, since compiling a kernel can take a minute."""
    needed: dict[str, trials.Trial] = {"fused_adam": trials.AdamTrial()}
    if sizes.key_size:
        needed["attention"] = trials.attention_trial(sizes)
    if has_experts:
        needed["grouped_product"] = trials.grouped_product_trial()
    if sizes.linear_size:
        needed["convolution"] = trials.convolution_trial()
        needed["delta_rule"] = trials.delta_rule_trial(sizes)
    return needed


def _objection(trial: trials.Trial, kernels: Kernels, device: Device) -> str | None:
    try:
        error = trial.error(kernels, device)
    except Exception as failure:  # a vendor's library may be absent, or raise anything
        first_line = str(failure).strip().partition("\n")[0]
        return f"{type(failure).__name__}: {first_line[:120]}"
    return None if error <= _TOLERANCE[device.compute_dtype] else f"its results are off by {error:.2g}"


def choose_kernels(device: Device, vendor: str, sizes: AttentionSizes, has_experts: bool) -> Kernels:
    """`vendor` is a key of FAST_CALLS."""
    taken = {}
    report = {}
    for operation, trial in _trials(sizes, has_experts).items():
        verdict = "plain torch"
        objections = []
        for name, call in FAST_CALLS[vendor].get(operation, {}).items():
            objection = _objection(trial, Kernels(**{operation: call}), device)
            if objection is None:
                taken[operation] = call
                verdict = name
                break
            objections.append(f"{name}: {objection}")
        report[operation] = f"{verdict} (not {'; not '.join(objections)})" if objections else verdict
    return dataclasses.replace(Kernels(**taken), report=report)


@functools.cache
def kernels_for(device: Device, sizes: AttentionSizes, has_experts: bool) -> Kernels:
    return device.kernels or choose_kernels(device, device.place.type, sizes, has_experts)
