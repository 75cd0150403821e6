import random

import pytest
import torch

from tests.support.models import load_reference, rewrite
from yeto.engine.batch import Batch, Request
from yeto.engine.plain import PlainBatch
from yeto.errors import BadInput
from yeto.families import is_packable
from yeto.modeling.devices import Device
from yeto.modeling.quantized import linears, served_model
from yeto.quant.api import requant
from yeto.quant.files.checkpoint import read_config

CPU = Device(torch.device("cpu"), torch.float32)


def batch_for(folder, max_sequences=7):
    packed = is_packable(read_config(folder))
    return (Batch if packed else PlainBatch)(
        served_model.ServedModel(folder, CPU, packed=packed).model, CPU.place, max_sequences
    )


def run(batch, requests):
    """They join while others are in mid-answer."""
    for request in requests:
        batch.waiting.append(request)
        batch.advance()
        batch.advance()
    while batch.waiting or batch.running:
        batch.advance()
    return requests


def some_requests():
    chance = random.Random(0)
    prompts = [chance.choices(range(48), k=length) for length in (1, 9, 60, 3, 5)]
    return [
        Request(prompt, 3, 12, 0.8, 10 * seed, {1, 5, 9, 20}, score_prompt=True) for seed, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen3_moe", "granitemoe", "deepseek_v3", "glm5_next", "qwen3_vl_moe"]
)
def test_cached_and_batched_logprobs_are_those_of_a_plain_forward_pass(tiny, family):
    model, requests = load_reference(tiny(family)).requires_grad_(False), run(batch_for(tiny(family)), some_requests())
    assert {choice.finish_reason for request in requests for choice in request.choices} == {"stop", "length"}
    for request in requests:
        for choice in request.choices:
            tokens, start = request.prompt + choice.tokens, len(request.prompt) - 1
            logits = model(torch.tensor([tokens])).logits[0, :-1]
            assert (logits / 0.8).log_softmax(-1)[range(len(logits)), tokens[1:]][start:].tolist() == pytest.approx(
                choice.logprobs, abs=1e-3
            )
        assert logits.log_softmax(-1)[range(start), request.prompt[1:]].tolist() == pytest.approx(
            request.prompt_logprobs, abs=1e-3
        )


def test_tokens_are_drawn_with_their_stated_probabilities(tiny):
    [request] = run(batch_for(tiny("llama")), [Request([4, 7], 4000, 1, 0.5, 0, set())])
    expected = (load_reference(tiny("llama"))(torch.tensor([[4, 7]])).logits[0, -1] / 0.5).softmax(-1)
    drawn = torch.bincount(torch.tensor([choice.tokens[0] for choice in request.choices]), minlength=48) / 4000
    assert (drawn - expected).abs().sum() < 0.1


def test_answer_i_uses_seed_plus_i(tiny):
    first, second = run(batch_for(tiny("llama")), [Request([4], 3, 8, 1.0, seed, set()) for seed in (7, 8)])
    assert first.choices[1].tokens == second.choices[0].tokens != first.choices[0].tokens


@pytest.mark.parametrize("has_vnni", [True, False])
def test_the_integer_kernel_equals_rounding_in_floats(tiny, tmp_path, monkeypatch, has_vnni):
    requant(tiny("llama"), tmp_path / "w4a8")
    monkeypatch.setattr(linears, "multiplies_int8", lambda: has_vnni)
    scores = {}
    for name, folder, choose in (
        ("integer", tmp_path / "w4a8", linears.integer_linear),
        ("float", tmp_path / "w4a8", lambda *_: None),
        ("base", tiny("llama"), lambda *_: None),
    ):
        monkeypatch.setattr(served_model, "integer_linear", choose)
        scores[name] = torch.tensor(run(batch_for(folder), some_requests()[2:3])[0].prompt_logprobs)
    assert (scores["integer"] - scores["float"]).abs().mean() * 4 < (scores["integer"] - scores["base"]).abs().mean()


@pytest.mark.skipif(not linears.has_avx2(), reason="the kernel is for x86")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (3, 67, 5), (64, 1536, 576)])
def test_the_int4_kernel_sums_exactly(monkeypatch, rows, inputs, outputs):
    monkeypatch.setattr(linears, "multiplies_int8", lambda: False)
    seeded, plain = torch.Generator().manual_seed(0), torch.nn.Linear(inputs, outputs)
    assert linears.integer_linear(plain, 8) is None
    linear = linears.integer_linear(plain, 4)
    linear.weight.data.random_(-8, 8, generator=seeded)
    linear.pack()
    codes = torch.randint(-128, 128, (rows, inputs), generator=seeded)
    assert torch.equal(linear.sums(codes.float()).long(), codes @ linear.weight.long().T)


def test_a_reload_to_another_width_is_refused(tiny, tmp_path):
    requant(tiny("llama"), tmp_path / "w4a8")
    settings = read_config(tmp_path / "w4a8")["quantization_config"]
    settings["config_groups"]["group_0"]["weights"]["num_bits"] = 8
    wider = rewrite(tmp_path / "w4a8", tmp_path / "wider", quantization_config=settings)
    served = served_model.ServedModel(tmp_path / "w4a8", CPU, packed=False)
    served.reload(tmp_path / "w4a8")
    with pytest.raises(BadInput, match="quantized differently"):
        served.reload(wider)


def test_top_p_draws_only_from_the_likeliest_tokens(tiny):
    [request] = run(batch_for(tiny("llama")), [Request([4, 7], 500, 1, 0.5, 0, set(), top_p=0.4)])
    ordered = (
        (load_reference(tiny("llama"))(torch.tensor([[4, 7]])).logits[0, -1] / 0.5).softmax(-1).sort(descending=True)
    )
    nucleus = ordered.indices[: int((ordered.values.cumsum(0) < 0.4).sum()) + 1]
    assert {choice.tokens[0] for choice in request.choices} == set(nucleus.tolist())
