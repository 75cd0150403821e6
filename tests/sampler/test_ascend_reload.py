"""The worker extension against vLLM's own reload and vllm-ascend's own W4A8 and W8A8 weight processing."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.models import has_adapters, rewrite
from tools.runs import ROOT
from yeto.quant.api import requant

pytestmark = [
    pytest.mark.parametrize("scheme", ["w4a8", "w8a8"]),
    pytest.mark.skipif(not has_adapters(), reason="vllm-ascend 0.35 does not run on the lowest versions"),
]
VENDOR = ROOT / ".servers/vllm-ascend"


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    assert (VENDOR / "complete").exists(), "run `make vllm-ascend`"
    folder = tmp_path_factory.mktemp("ascend")
    torch.manual_seed(1)
    trained = rewrite(
        tiny("qwen3_moe"),
        folder / "trained",
        lambda tensors: {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in tensors.items()},
    )
    for scheme in ("w4a8", "w8a8"):
        for number, source in enumerate([tiny("qwen3_moe"), trained]):
            requant(source, folder / f"{scheme}-{number}", scheme=scheme)
    path = [VENDOR / "vendor", VENDOR / "dependencies", ROOT / "tests/support/ascend", ROOT / "yeto/sampler/extension"]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "VLLM_PLUGINS": "", "VLLM_NO_USAGE_STATS": "1"}
    variables |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "DO_NOT_TRACK": "1"}
    command = [sys.executable, ROOT / "tests/sampler/ascend_worker.py", folder]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert not result.returncode, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def test_after_an_update_every_tensor_equals_a_cold_loads_at_its_old_address(outcomes, scheme):
    found = outcomes[scheme]
    assert found["updated"] == []
    assert found["one layer updated"] and all(".layers.0." in name for name in found["one layer updated"])
    # vLLM alone binds W8A8's FP32 scales anew, and a graph would go on reading the old ones.
    stale = {name.rpartition(".")[2] for name in found["without the extension"]}
    assert stale == ({"w13_weight_scale_fp32", "weight_scale_fp32"} if scheme == "w8a8" else set())


def test_the_proof_passes_on_a_sound_engine_and_watches_derived_tensors(outcomes, scheme):
    derived = "w13_scale_bias" if scheme == "w4a8" else "w13_weight_scale_fp32"
    assert outcomes[scheme]["proofs"]["none"] == [] and f"parts.0.{derived}[2]" in outcomes[scheme]["watched"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("does nothing", "left these as they were: parts.0.w13_weight[0]"),
        ("skips an expert", "left these as they were: parts.0.w13_weight[1], parts.0.w2_weight[1]"),
        ("keeps a stale tensor", "left these as they were: parts.0._merged_weight."),
        ("moves a parameter", "would still read the old values: parts.0.w2_weight."),
    ],
)
def test_the_proof_catches_a_faulty_reload(outcomes, scheme, fault, message):
    assert message in outcomes[scheme]["proofs"][fault]
