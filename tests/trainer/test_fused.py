"""The fused step on one rank, against the plain one. `test_gradient.py` holds it to transformers under each layout."""

import dataclasses
import gc
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support import fusing, vendor_calls
from tests.support.models import has_adapters, rewrite
from tests.support.runs import a_job
from tools.runs import ROOT
from tools.sweep.configs import config_of, model_types
from yeto.families.attention import attention_sizes
from yeto.families.table import architectures
from yeto.model_check.checks import tree_of
from yeto.model_check.tiny import write_tiny_copy
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels import fuser
from yeto.modeling.kernels.selection import choose_kernels
from yeto.modeling.kernels.stretches import Stretch, fused
from yeto.modeling.quantized import activations
from yeto.modeling.quantized.grid import dequantize, fused_codes, fused_values
from yeto.quant.grid import FP8
from yeto.quant.native import kernel
from yeto.quant.source import Source
from yeto.trainer.backends.fsdp2.policy import Policy
from yeto.trainer.backends.scores import Head
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks

pytestmark = pytest.mark.skipif(not has_adapters(), reason="the lowest versions lack these models")
TRAINED = {name for name, known in architectures().items() if not known.refusal}
FP32 = Device(HOST, torch.float32)
BF16 = Device(HOST, torch.bfloat16)


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def uncompiled(monkeypatch):
    fusing.skip_the_compiler(monkeypatch)


POLICIES = []


@pytest.fixture(autouse=True)
def _free_the_policies():
    """autograd's hooks keep a policy alive for good, and the sweep's 400 would fill the machine."""
    yield
    while POLICIES:
        policy = POLICIES.pop()
        tensors = [tensor for _, _, tensor in policy.state()]
        for shard in policy.trained:
            tensors += [shard.parameter, shard.master]
        for tensor in tensors:
            tensor.grad = None
            tensor.untyped_storage().resize_(0)


def a_policy(folder, is_fused, grid=None, device=FP32, vendor="cpu", **trainer):
    source = Source.open(folder)
    kernels = choose_kernels(device, vendor, attention_sizes(source.config), True, is_fused)
    job = a_job(trainer=trainer, algorithm={"entropy_bonus": 0.1})
    ranks = Ranks(dataclasses.replace(device, kernels=kernels), job.trainer)
    policy = Policy(source, grid and source.quantized_layout(grid), job, ranks)
    policy.sync_weights()
    POLICIES.append(policy)
    return policy


def a_batch(policy, length=12):
    tokens = np.random.default_rng(length).integers(10, 40, (3, length)).tolist()
    return MicroBatch([tree_of(*tokens[: 3 if policy.shares_prompts else 2])], HOST)


def one_pass(policy, length=48):
    """The log-probs and entropies, and the gradient."""
    scores = policy.scores(a_batch(policy, length), 0.7)
    policy.backward((scores * torch.linspace(-1, 2, scores.numel()).view_as(scores)).sum())
    return scores.detach(), {shard.name: shard.master.grad for shard in policy.trained}


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def assert_same_pass(folder, tolerance=2e-5, **how):
    policy = a_policy(folder, True, **how)
    scores, gradients = one_pass(policy)
    plain_scores, plain_gradients = one_pass(a_policy(folder, False, **how))
    assert gap(scores, plain_scores) <= tolerance
    floor = 0.01 * torch.cat([gradient.flatten() for gradient in plain_gradients.values()]).norm()
    gaps = {name: (gradients[name] - plain).norm() / (plain.norm() + floor) for name, plain in plain_gradients.items()}
    assert {name: value for name, value in gaps.items() if not value <= tolerance} == {}
    return policy


def stretches_of(policy):
    return {name.partition(" [")[0] for name in policy.kernels.report if name.endswith("]")}


HEAD = {"head", "head, gradient", "norm, gradient", "norm, gradient of the weights"}
ROTARY = {"rotary positions of queries", "rotary positions of keys, gradient"}
ROUNDED = {"norm to int8", "residual and norm to int8", "rounding to int8", "weights' codes, int8"}


@pytest.mark.parametrize(
    ("family", "grid", "expected"),
    [
        ("deep-qwen3", "w8a8", {*ROTARY, *ROUNDED, "gate to int8"}),
        ("qwen2_moe", "fp8", {*ROTARY, "gate to FP8", "experts' gate to FP8, weighted", "experts' sum"}),
        ("deepseek_v3", None, {*ROTARY, "residual and norm", "gate", "experts' gate, weighted"}),
        ("qwen3_5_moe_text", None, {*ROTARY, "residual and norm", "gated norm"}),
        ("glm5_next", None, {"streams' mixing", "streams' sum", "forget gate", "gated norm", "indexer's scores"}),
    ],
)
def test_each_part_is_fused_and_the_pass_is_the_plain_one(tiny, uncompiled, family, grid, expected):
    policy = assert_same_pass(tiny(family), grid=grid)
    assert expected | HEAD <= stretches_of(policy)
    assert fusing.not_taken(policy.kernels.report) == {}


@pytest.mark.long
@pytest.mark.parametrize("model_type", [name for name in model_types() if name in TRAINED])
def test_every_architecture_that_passes_its_check_has_the_plain_pass(uncompiled, tmp_path, model_type):
    write_tiny_copy(config_of(model_type), tmp_path)
    assert fusing.not_taken(assert_same_pass(tmp_path, tolerance=1e-3).kernels.report) == {}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "grid", "tolerance"),
    [("qwen2_moe", "w8a8", 0.011), ("glm5_next", "w4a8", 1e-3), ("glm5_next", None, 2e-5)],
)
def test_compiled_kernels_are_taken_and_serve_every_length(tiny, family, grid, tolerance):
    """A compiled norm sums in another order, so an activation on the edge between two codes may take the other."""
    policy = assert_same_pass(tiny(family), grid=grid, tolerance=tolerance)
    assert fusing.not_taken(policy.kernels.report) == {}
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (2, 7, 16, 32, 90):
            one_pass(policy, length)


def test_ascend_takes_torch_npus_operators_where_they_are_the_models_arithmetic(tiny, monkeypatch):
    vendor_calls.install(monkeypatch, "ascend")
    monkeypatch.setattr(fuser, "_HOST_TRIAL_ELEMENTS", 0)
    policy = assert_same_pass(tiny("qwen2_moe"), vendor="npu", grid="w8a8")
    assert {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_moe_token_unpermute"} <= vendor_calls.CALLS
    assert fusing.not_taken(policy.kernels.report) == {}

    vendor_calls.CALLS.clear()
    assert_same_pass(tiny("glm5_next"), vendor="npu", tolerance=1e-4)
    assert "npu_swiglu" not in vendor_calls.CALLS  # GLM clamps its gates

    with_offset_norms = assert_same_pass(tiny("qwen3_5_moe_text"), vendor="npu", tolerance=1e-4)
    assert "off by" in with_offset_norms.kernels.report["norm [32]"]


def test_a_layer_that_scales_its_residuals_keeps_its_own_code(tiny, uncompiled, tmp_path):
    folder = rewrite(tiny("llama"), tmp_path, model_type="granite", residual_multiplier=0.3)
    fused_parts = stretches_of(assert_same_pass(folder))
    assert "gate" in fused_parts
    assert "residual and norm" not in fused_parts


@pytest.mark.parametrize(("is_fused", "roundings"), [(False, 4), (True, 1)])
def test_an_input_is_rounded_once_and_within_the_kernel_that_makes_it(
    tiny, uncompiled, monkeypatch, is_fused, roundings
):
    """A layer has seven linears and four inputs. Only attention's output comes from no stretch."""
    policy = a_policy(tiny("llama"), is_fused, "w8a8")
    policy.logprobs(a_batch(policy), 1.0)  # the trials
    calls = []
    monkeypatch.setattr(
        activations, "note_rounded", lambda *given, note=activations.note_rounded: calls.append(note(*given))
    )
    policy.logprobs(a_batch(policy), 1.0)
    assert len(calls) == 2 * roundings


def kept_bytes(policy):
    """What a forward pass leaves allocated."""
    policy.logprobs(a_batch(policy), 1.0)  # the trials
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = policy.scores(a_batch(policy, 64), 1.0)
    del scores
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


def test_fused_layers_keep_less_and_recomputed_ones_the_least(tiny, uncompiled):
    folder = tiny("deep-qwen3_moe")
    plain = kept_bytes(a_policy(folder, False, "w8a8", BF16))
    none, half, every = (kept_bytes(a_policy(folder, True, "w8a8", BF16, recomputed_layers=n)) for n in (0, 2, 4))
    assert none < 0.8 * plain
    assert every < 0.1 * none
    assert half == pytest.approx((none + every) / 2, rel=0.05)


def test_a_tensor_that_changes_after_it_was_kept_is_an_error(tiny, uncompiled):
    policy = a_policy(tiny("llama"), True)
    scores = policy.scores(a_batch(policy), 1.0)
    with torch.no_grad():
        policy.model.model.layers[0].input_layernorm.weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed a tensor that its gradient needs"):
        policy.backward(scores.sum())


def a_fuser(device=FP32, must_be_quicker=False):
    report = {}
    return fuser.NodeFuser(device, "cpu", report, must_be_quicker=must_be_quicker), report


def test_the_head_is_log_softmax_with_ruled_out_tokens_and_reads_its_logits_once(uncompiled, monkeypatch):
    monkeypatch.setattr("yeto.trainer.backends.scores.LOGIT_CHUNK", 2)
    logits = 9 * torch.randn(12, 3000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits[:, 1000:2100] = -torch.inf  # a whole block among them
    targets = torch.arange(12) * 80
    pull = torch.linspace(-1, 2, 24).view(2, 12)
    ours = logits.float().requires_grad_()
    kernels, _ = a_fuser()
    calls = []
    monkeypatch.setattr(kernels, "run", lambda *given, run=kernels.run: calls.append(given[0].name) or run(*given))
    scores = Head(lambda states: states * 1, True, False, kernels).scores(ours, targets, 0.6)
    scores.backward(pull)

    possible = logits[:, logits[0].isfinite()].requires_grad_()
    logprobs = (possible / 0.6).log_softmax(-1)
    expected = torch.stack([logprobs[range(12), targets], -(logprobs.exp() * logprobs).sum(-1)])
    expected.backward(pull.double())
    assert (scores - expected).abs().max() < 2e-5
    assert gap(ours.grad[:, logits[0].isfinite()], possible.grad) < 1e-5
    assert not ours.grad[:, 1000:2100].any()
    assert sorted(calls) == ["head"] * 3 + ["head, gradient"] * 3


DOUBLE = Stretch("double", lambda rows: (2 * rows,))


def no_compiler(_):
    raise OSError("no gcc\nat all")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda _: lambda rows: (2.1 * rows,), "its results are off by 0.05"),
        (lambda _: lambda rows: (rows * torch.nan,), "its results are off by nan"),
        (no_compiler, "OSError: no gcc)"),
        (lambda _: DOUBLE.function, "it takes 3.00 times as long"),
    ],
)
def test_a_kernel_that_is_wrong_missing_or_slower_is_left_out_with_its_reason(monkeypatch, make, reason):
    monkeypatch.setattr(fuser, "compiled", make)
    times = iter([3, 1])
    monkeypatch.setattr(Device, "seconds", lambda *_: next(times))
    kernels, report = a_fuser(must_be_quicker=True)
    rows = torch.randn(5, 4)
    assert fused(kernels, DOUBLE, rows)[0].equal(2 * rows)
    assert report["double [4]"].startswith(f"plain torch (not torch.compile: {reason}")


def test_auto_fuses_on_cards_alone():
    def fuses(vendor, setting):
        return choose_kernels(FP32, vendor, attention_sizes({"layer_types": ["mamba"]}), False, setting).fuser

    assert [bool(fuses(vendor, "auto")) for vendor in ("cpu", "cuda", "npu")] == [False, True, True]
    assert fuses("cpu", True)
    assert not fuses("cuda", False)


@pytest.mark.long
@pytest.mark.parametrize("bits", [4, 8, FP8])
def test_compiled_codes_are_the_converters_for_every_pair_of_a_value_and_a_scale(bits):
    """Each row has one largest value of each mantissa, and every BF16 value down to 2^-20 of it."""
    every_value = torch.arange(107 << 7, 128 << 7, dtype=torch.int16).view(torch.bfloat16)
    largest = every_value[-128:, None]
    rows = torch.cat([largest, -every_value.minimum(largest), every_value.minimum(largest)], dim=1)
    rows = torch.cat([rows, torch.zeros_like(rows[:1]), rows * 2**-100])
    kernels, report = a_fuser(BF16)
    codes, scales = fused_codes(kernels, rows, bits)
    expected_codes, expected_scales = kernel.quantize_rows(rows.float().numpy(), bits)
    assert codes.numpy().tobytes() == expected_codes.tobytes()
    assert scales.view(torch.int16).numpy().tobytes() == expected_scales.tobytes()
    assert fused_values(kernels, codes, scales, torch.bfloat16, bits).equal(
        dequantize(codes, scales, torch.bfloat16, bits)
    )
    assert set(report.values()) == {"torch.compile"}


RESTART = """
import json, torch
from torch._dynamo.utils import counters
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels.fuser import NodeFuser
from yeto.modeling.quantized.activations import round_activations
fuser = NodeFuser(Device(HOST, torch.float32), "cpu", dict(), must_be_quicker=False)
round_activations(torch.randn({rows}, 64), 8, fuser)
print(json.dumps([counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]]))
"""


@pytest.mark.long
def test_a_new_process_compiles_nothing_again(tmp_path):
    def misses_and_hits(rows):
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", RESTART.format(rows=rows)], env=env, cwd=ROOT))

    assert misses_and_hits(10) == [1, 0]
    assert misses_and_hits(333) == [0, 1]
