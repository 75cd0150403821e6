"""The vendors' calls, as stand-ins with their signatures, and the trial that each must pass."""

import sys

import pytest
import torch

from tests.support import vendor_calls
from yeto.families.attention import AttentionSizes
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels import Kernels
from yeto.modeling.kernels.selection import choose_kernels

SIZES = AttentionSizes(key_size=24, value_size=16, window=16, linear_size=16, decays_by_channel=True)
CARD = Device(HOST, torch.bfloat16)


def chosen(vendor):
    return choose_kernels(CARD, vendor_calls.DEVICE_TYPES[vendor], SIZES, has_experts=True)


@pytest.mark.parametrize(
    ("vendor", "calls"),
    [
        ("nvidia", {"varlen_attn"}),
        ("ppu", {"flash_attn_varlen_func"}),
        ("ascend", {"npu_fusion_attention", "npu_grouped_matmul"}),
    ],
)
def test_each_vendors_calls_are_taken_when_they_agree(monkeypatch, vendor, calls):
    vendor_calls.install(monkeypatch, vendor)
    kernels = chosen(vendor)
    assert calls | {"causal_conv1d", "chunk_kda"} == vendor_calls.CALLS
    assert len(kernels.report) == 5
    assert not [call for call in kernels.report.values() if call.startswith("plain")]
    assert kernels.fused_adam
    assert kernels.attention
    assert kernels.delta_rule is not Kernels().delta_rule


def test_torch_2_11s_attention_is_taken_too(monkeypatch):
    vendor_calls.install(monkeypatch, "nvidia")
    monkeypatch.setattr(sys.modules["torch.nn.attention.varlen"], "varlen_attn", vendor_calls.varlen_attn_of_torch_2_11)
    assert chosen("nvidia").report["attention"] == "torch varlen_attn"


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ([3, 1, 2], "FlashAttention 3"),
        ([1, 2, 3], "FlashAttention 4"),
        ([3, 2, 1], "torch varlen_attn"),
    ],
)
def test_the_quickest_right_attention_is_taken(monkeypatch, times, verdict):
    vendor_calls.install(monkeypatch, "hopper")
    monkeypatch.setattr(Device, "seconds", lambda _, work: work() or times.pop(0))
    report = choose_kernels(CARD, "cuda", AttentionSizes(key_size=24, value_size=16, window=16), False, "auto").report
    assert report["attention"].startswith(f"{verdict} (not flash_attn: ModuleNotFoundError")
    assert report["attention"].count("times as long") == 2


def ignoring_the_window(*arguments, **options):
    return vendor_calls.npu_fusion_attention(*arguments, **options | {"sparse_mode": 3})


def leaving_an_unused_experts_gradient_unwritten(*arguments, **options):
    [product] = vendor_calls.npu_grouped_matmul(*arguments, **options)
    if options["group_type"] == 2:
        product[options["group_list"] == 0] = torch.nan
    return [product]


def forgetting_the_first_state(**options):
    first = options["initial_state"]
    return vendor_calls.chunk_kda(**options | {"initial_state": None if first is None else first * 0})


def raising(**_):
    raise RuntimeError("no kernel image is available\nfor this device")


@pytest.mark.parametrize(
    ("module", "name", "faulty", "operation", "reason"),
    [
        ("torch_npu", "npu_fusion_attention", ignoring_the_window, "attention", "off by"),
        ("torch_npu", "npu_grouped_matmul", leaving_an_unused_experts_gradient_unwritten, "grouped_product", "nan"),
        ("fla.ops.kda", "chunk_kda", forgetting_the_first_state, "delta_rule", "off by"),
        ("fla.modules.causal_conv1d", "causal_conv1d", raising, "convolution", "no kernel image is available;"),
    ],
)
def test_a_call_that_disagrees_is_left_out_with_its_reason(monkeypatch, module, name, faulty, operation, reason):
    vendor_calls.install(monkeypatch, "ascend")
    monkeypatch.setattr(sys.modules[module], name, faulty)
    kernels = chosen("ascend")
    assert getattr(kernels, operation) is getattr(Kernels(), operation)
    assert [key for key, call in kernels.report.items() if call.startswith("plain torch (not")] == [operation]
    assert reason in kernels.report[operation]
