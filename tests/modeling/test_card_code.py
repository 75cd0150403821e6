"""The code that would run on a card, as far as Triton can show it without one."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tools import bench_ceiling
from tools.published_models import CONFIGS
from tools.runs import ROOT
from yeto.plan.trainer import rehearsal

pytestmark = pytest.mark.long
HOPPER_SHARED_BYTES = 227 << 10


def with_triton(module, *arguments, stdin=None, **variables):
    assert (ROOT / ".servers/triton/triton").is_dir(), "run `make triton`"
    env = os.environ | {"PYTHONPATH": str(ROOT / ".servers/triton"), **variables}
    command = [sys.executable, "-m", f"tests.modeling.{module}", *arguments]
    printed = subprocess.check_output(command, input=stdin, cwd=ROOT, env=env, text=True)
    return [json.loads(line) for line in printed.splitlines()]


def test_sparse_attention_and_its_gradients_are_dense_attentions():
    [found] = with_triton("triton_worker", "numbers", TRITON_INTERPRET="1")
    assert max(found["errors"]) < 2e-6
    assert found["verdict"] == "Triton"


def test_sparse_attention_compiles_for_hopper_within_its_memory(tmp_path):
    [kernels] = with_triton("triton_worker", "hopper", TRITON_CACHE_DIR=str(tmp_path))
    assert max(kernel["shared"] for kernel in kernels) <= HOPPER_SHARED_BYTES
    assert max(kernel["spilled"] for kernel in kernels) <= 256  # bytes of a thread, whose registers hold 1,020


class Requested(Exception):
    pass


@pytest.mark.parametrize("case", [*bench_ceiling.CASES, "Qwen3-30B-A3B fp8"])
def test_each_stretch_that_a_rehearsal_counts_is_one_kernel(monkeypatch, tmp_path, case):
    def intercept(command, input, **_):
        raise Requested(json.loads(input))

    monkeypatch.setattr(rehearsal, "subprocess", SimpleNamespace(run=intercept))
    with pytest.raises(Requested) as requested:
        bench_ceiling.rehearsed(case, tmp_path)
    [request] = requested.value.args
    text = request["config"].get("text_config", request["config"])
    layers = 4 if "text_config" in CONFIGS[case.split()[0]] else 1  # enough for each kind
    text |= {key: text[key][:layers] for key in ("layer_types", "mlp_layer_types") if key in text}
    text["num_hidden_layers"] = layers

    stretches = with_triton("kernel_counter", stdin=json.dumps(request))
    assert len(stretches) > 12
    # A sum over all rows ends with a second kernel, which adds up the first one's partial sums.
    several = [each for each in stretches if each["kernels"] != 1]
    assert [each for each in several if each["kernels"] > 2 or not each["name"].endswith("of the weights")] == []
    assert [each for each in stretches if each["spare"] > 0.01] == []
