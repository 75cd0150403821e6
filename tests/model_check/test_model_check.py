"""Models whose configs mislead are computed as transformers computes them, and the model check finds what is not."""

import functools
import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests.support.models import has_adapters, load_reference, tensors_of
from tests.support.odd_models import CASES, save_odd
from tools.runs import ROOT
from yeto import families
from yeto.engine.batch import Request
from yeto.engine.plain import DECODERS
from yeto.exchange.models import model_checks
from yeto.model_check import verdict
from yeto.model_check.checks import tree_of
from yeto.model_check.tiny import NoTinyCopy
from yeto.modeling.attention import rows
from yeto.modeling.devices import HOST, Device
from yeto.modeling.quantized.served_model import ServedModel
from yeto.modeling.structure import parts
from yeto.quant.api import requant
from yeto.quant.files.checkpoint import read_config
from yeto.quant.source import Source
from yeto.serving.sizes import rough_parameters
from yeto.trainer.backends.fsdp2.forward_pass import Scorer
from yeto.trainer.packing import MicroBatch

pytestmark = pytest.mark.skipif(not has_adapters(), reason="the lowest transformers lacks some of these models")
FP32 = Device(HOST, torch.float32)
TOKENS = torch.randint(2, 44, (16,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    return functools.cache(lambda case: save_odd(case, tmp_path_factory.mktemp("model")))


def plain_logprobs(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize("case", [case for case in CASES if case != "encoder"])
@torch.no_grad()
def test_a_misleading_model_is_trained_and_sampled_as_transformers_computes_it(odd, case):
    folder = odd(case)
    reference = load_reference(folder)
    config = Source.open(folder).config
    model_check = verdict.check_config(config)
    assert (model_check.refusal, model_check.warning) == (None, None)
    checked = model_check.findings.added_to(config)

    packed = families.trains_packed(checked)
    assert packed == families.trains_packed(config)
    assert packed == (case in ("scaled head", "own head", "ernie", "fused linears", "default heads", "mixtral"))
    scorer = Scorer(
        ServedModel(folder, FP32, packed=packed).model, packed=packed, sequence_group=None, entropy_gradient=False
    )
    before = [tree_of([5, 6], [7, 8, 9])] if packed else []
    ours = scorer(MicroBatch([*before, tree_of(TOKENS[:1], TOKENS[1:])], HOST), 1.0, {})[0][-15:]
    torch.testing.assert_close(ours, plain_logprobs(reference, TOKENS[:1], TOKENS[1:]), atol=1e-4, rtol=0)

    way = families.decoding(checked)
    batch = DECODERS[way](ServedModel(folder, FP32, packed=way == "batched").model, HOST, 8)
    request = Request(TOKENS[:5], 3, 9, 1.0, 0, {3, 4, 5, 6})
    batch.waiting.append(request)
    while batch.waiting or batch.running:
        batch.advance()
    for choice in request.choices:
        theirs = plain_logprobs(reference, request.prompt, choice.tokens)
        torch.testing.assert_close(torch.tensor(choice.logprobs), theirs, atol=1e-4, rtol=0)


def test_a_model_that_sees_later_tokens_is_refused(odd):
    assert "not causal" in verdict.check_config(read_config(odd("encoder"))).refusal


def test_a_plain_pass_that_disagrees_is_refused(odd, monkeypatch):
    monkeypatch.setattr(parts.SplitModel, "logits", lambda self, hidden: self._model.lm_head(hidden))
    assert "differ from transformers'" in verdict.check_config(read_config(odd("scaled head"))).refusal


def test_a_mode_that_disagrees_is_turned_off_alone(odd, monkeypatch):
    monkeypatch.setattr(rows.RowLayout, "positions", property(lambda layout: torch.arange(layout.length).numpy()))
    findings = verdict.check_config(read_config(odd("fused linears"))).findings
    assert "packing" not in findings.off  # rotary positions are relative
    assert findings.notes(with_built_in_engine=False)[0].startswith("The trainer computes a prompt again for each")


def test_a_config_that_cannot_be_made_small_falls_back_on_its_architecture(odd, monkeypatch):
    def fail(config, folder):
        raise NoTinyCopy("it is stubborn")

    monkeypatch.setattr(verdict, "write_tiny_copy", fail)
    model_check = verdict.check_config(read_config(odd("convolution")))
    assert not model_check.refusal
    assert "could not be checked" in model_check.warning
    assert "packing" in model_check.findings.off
    monkeypatch.setattr(verdict, "architecture_of", lambda config: None)
    assert verdict.check_config(read_config(odd("convolution"))).refusal == "it is stubborn"


def test_a_model_check_is_run_once(odd, tmp_path, monkeypatch):
    config = read_config(odd("mixtral"))
    first = model_checks.read_model_check(config, tmp_path)
    assert first.findings.settings["num_experts"] == 4
    assert not first.findings.off
    monkeypatch.setattr(model_checks.sys, "executable", "false")
    assert model_checks.read_model_check(first.findings.added_to(config), tmp_path) == first


def test_a_stored_head_is_kept_and_the_config_says_so(odd, tmp_path):
    requant(odd("own head"), tmp_path, scheme="w8a8")
    assert read_config(tmp_path)["tie_word_embeddings"] is False
    assert tensors_of(tmp_path)["lm_head.weight"].equal(tensors_of(odd("own head"))["lm_head.weight"])


def test_experts_are_counted_under_any_key(odd):
    config = read_config(odd("ernie"))
    assert (families.expert_count(config), families.config_number(config, "num_experts_per_tok")) == (4, 2)
    stored = sum(tensor.numel() for name, tensor in tensors_of(odd("ernie")).items() if ".experts." in name)
    assert rough_parameters(config)[0] > 0
    assert rough_parameters(verdict.check_config(config).findings.added_to(config))[0] == stored


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_next",
        "mixtral",
        "gpt_oss",
        "llama4_text",
        "glm4_moe_lite",
        "glm4v_moe",
        "deepseek_v2",
        "olmoe",
        "phimoe",
        "minimax_m2",
        "hunyuan_v1_moe",
        "lfm2_moe",
        "granitemoehybrid",
        "kimi_k25",
    ],
)
def test_an_moes_default_config_is_read_without_torch(model_type):
    parsed = transformers.AutoConfig.for_model(model_type)
    text = parsed.get_text_config()
    experts = next(
        getattr(text, key) for key in ("num_local_experts", "num_experts", "n_routed_experts") if hasattr(text, key)
    )
    for config in (json.loads(parsed.to_json_string(use_diff=False)), {"model_type": model_type}):
        assert families.expert_count(config) == experts > 0
        assert not {"expert_parallel", "routing_replay", "w4a8", "w8a8"} & families.modes_off(config)


def sweep(*model_types):
    result = subprocess.run(
        [sys.executable, "-m", "tools.sweep", *model_types], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return dict(line.split(": ", 1) for line in result.stdout.splitlines())


@pytest.mark.long
def test_each_way_of_storing_and_routing_experts_trains_on_two_ranks():
    assert set(sweep("gpt_oss", "llama4_text", "phimoe", "param2moe").values()) == {"right"}


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_every_architecture_is_right_or_refused():
    from tools.sweep.configs import is_decoder_only

    verdicts = [verdict for name, verdict in sweep().items() if is_decoder_only(name)]
    assert len(verdicts) > 150
    assert verdicts.count("right") >= 0.9 * len(verdicts)
