"""Models beyond Llama's layout, through the real loop."""

import pytest
import torch
import transformers

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.models import has_adapters, rewrite, tensors_of
from tests.support.odd_models import in_mxfp4, save_odd, save_with_own_code

pytestmark = [
    pytest.mark.usefixtures("leaves_nothing"),
    pytest.mark.skipif(not has_adapters(), reason="the lowest transformers lacks some of these models"),
]
ROLLOUT = {"prompts_per_step": 3, "answers_per_prompt": 6, "max_new_tokens": 6, "staleness": 0}


def train_and_export(folder, inventory, **options):
    result = yeto("rl", "launch", "--node-inventory", inventory, "--run", "any")
    metrics = yeto_json("rl", "metrics")
    assert all(step["actor/grad_norm"] > 0 and step["rollout_corr/k3_kl"] < 0.01 for step in metrics)
    yeto("rl", "export", "any", folder / "trained")
    _, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "trained", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return result, metrics[-1]


@pytest.fixture
def with_own_code(tmp_path, tiny):
    base = save_with_own_code(tmp_path / "base")
    for file in [*tiny("llama").glob("tokenizer*"), *tiny("llama").glob("*.jinja")]:
        (base / file.name).write_bytes(file.read_bytes())
    with (base / "homemade.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    return base


def test_a_models_own_code_runs_only_if_the_job_says_so(tmp_path, with_own_code):
    write_job(tmp_path, with_own_code)
    refusal = yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path), status=2).stderr
    assert str(with_own_code) in refusal
    assert "set `trust_remote_code: true`" in refusal
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_a_model_with_its_own_code_trains_once_it_is_trusted(tmp_path, with_own_code):
    write_job(tmp_path, with_own_code, steps=2, rollout=ROLLOUT, trust_remote_code=True)
    train_and_export(tmp_path, write_local_inventory(tmp_path, {"cards": 2}), trust_remote_code=True)


def test_a_tokenizer_that_is_only_code_is_refused_with_the_remedy(tmp_path, tiny):
    base = rewrite(tiny("llama"), tmp_path / "base")
    (base / "tokenizer.json").unlink()
    (base / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}}')
    write_job(tmp_path, base)
    refusal = yeto("rl", "plan", "--node-inventory", write_local_inventory(tmp_path), status=2).stderr
    assert "tokenizer_config.json" in refusal
    assert "trust_remote_code: true" in refusal


def test_the_plan_says_what_is_turned_off_and_refuses_what_needs_it(tmp_path):
    write_job(tmp_path, save_odd("infinity", tmp_path / "base"))
    where = ("--node-inventory", write_local_inventory(tmp_path, {"cards": 2}))
    assert "The trainer takes one sequence in each pass: its log-probs differ" in yeto("rl", "plan", *where).stdout
    plan = yeto_json("rl", "plan", *where)
    assert {"packing", "w4a8"} <= plan["turned_off"].keys()
    assert plan["samplers"][0]["format"] == "w8a8"
    refusal = yeto("rl", "launch", *where, "--set", "trainer.sequence_parallel=2", status=2).stderr
    assert "needs attention that yeto computes itself" in refusal


@pytest.mark.long
def test_a_model_that_fails_its_check_is_refused_by_name(tmp_path):
    write_job(tmp_path, save_odd("encoder", tmp_path / "base"))
    refusal = yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path), status=2).stderr
    assert "cannot train this bert model" in refusal
    assert "not causal" in refusal


@pytest.mark.long
def test_gpt_oss_trains_from_mxfp4_with_divided_experts_and_replayed_routing(tmp_path):
    original = save_odd("gpt-oss", tmp_path / "original")
    values = {}
    settings = {"quant_method": "mxfp4"}
    base = rewrite(original, tmp_path / "base", lambda tensors: in_mxfp4(tensors, values), quantization_config=settings)
    write_job(tmp_path, base, steps=2, rollout=ROLLOUT, optimizer={"lr": 1e-3}, trainer={"expert_parallel": 2})
    _, metrics = train_and_export(tmp_path, write_local_inventory(tmp_path, {"cards": 2}))
    assert metrics["routing/replayed"] == 1
    assert metrics["release/changed_codes"] > 0
    yeto("rl", "export", "any", tmp_path / "masters", "--masters")
    for name, tensor in tensors_of(tmp_path / "masters").items():
        torch.testing.assert_close(tensor, values[name], atol=0.01, rtol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("case", ["recurrent", "convolution", "infinity", "own head", "llama 4", "default soft cap"])
def test_a_misleading_model_goes_through_the_loop(tmp_path, case):
    base = save_odd(case, tmp_path / "base")
    write_job(tmp_path, base, steps=2, rollout=ROLLOUT)
    result, _ = train_and_export(tmp_path, write_local_inventory(tmp_path))
    assert ("The trainer takes one sequence in each pass" in result.stderr) == (case != "own head")
    before, after = tensors_of(base), tensors_of(tmp_path / "trained")
    assert before.keys() == after.keys()
    if case == "own head":
        assert not after["lm_head.weight"].equal(after["model.embed_tokens.weight"])
