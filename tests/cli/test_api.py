"""`yeto.api`, as a program uses it."""

import asyncio
import json

import pytest
import torch
import transformers

from tests.support.cli import write_job, write_local_inventory, write_sft_job, yeto, yeto_json
from tests.support.models import load_reference
from yeto import api

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def greedy_digit_shares(folder, prompts):
    """The job's reward for each prompt, by transformers alone."""
    model = load_reference(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    shares = []
    for prompt in prompts:
        tokens = torch.tensor([tokenizer.encode(f"<s>{prompt}=")])
        mask = torch.ones_like(tokens)  # or `generate` would take <s> for padding
        answer = model.generate(tokens, attention_mask=mask, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
        shares.append(sum(map(str.isdigit, tokenizer.decode(answer, skip_special_tokens=True))) / 6)
    return shares


@pytest.fixture(scope="module")
def launched(module_folder, tiny):
    """What `api.launch` returned and reported, in an event loop as in a notebook. The run learns to write digits."""
    write_sft_job(module_folder, tiny("llama"))
    inventory = write_local_inventory(module_folder, samplers=())
    overrides = {"steps": 5, "optimizer.lr": 2e-2, "data": module_folder / "sums.jsonl"}
    lines = []

    async def in_a_notebook():
        return api.launch(inventory, run="r", overrides=overrides, progress=lines.append)

    return asyncio.run(in_a_notebook()), lines


@pytest.fixture(scope="module")
def exported(launched, module_folder):
    assert api.export("r", module_folder / "trained")["step"] == 5
    return module_folder / "trained"


def test_a_plan_and_a_dry_run_give_what_json_prints(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    inventory = write_local_inventory(tmp_path, samplers=[{"format": "bf16"}])
    assert api.plan(inventory) == yeto_json("rl", "plan", "--node-inventory", inventory)
    assert api.launch(inventory, overrides={"optimizer.lr": 2e-2}, dry_run=True)["job"]["optimizer"]["lr"] == 2e-2


def test_a_launch_reports_its_progress_and_returns_the_last_status(launched):
    status, lines = launched
    assert status["state"] == "finished"
    assert "step 5/5" in lines


def test_a_runs_status_and_metrics_are_what_json_prints(launched, module_folder):
    store = f"file://{module_folder}/store"
    assert api.status("r", store=store) == yeto_json("rl", "status", "r") == api.stop("r")
    assert api.metrics("r", store=store) == yeto_json("rl", "metrics", "r")


def test_a_program_converts_what_it_exported(exported, tmp_path):
    assert api.requant(exported, tmp_path / "converted", scheme="w8a8")["complete"]


def test_an_evaluation_equals_plain_transformers_and_prints_nothing(exported, tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setenv("YETO_CPU_BF16", "0")  # so that greedy answers equal the reference's
    write_job(tmp_path, tiny("llama"))
    inventory = write_local_inventory(tmp_path, samplers=[{"format": "bf16"}])
    prompts = [json.loads(line)["prompt"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    expected = torch.tensor(greedy_digit_shares(exported, prompts))
    assert expected.sum() > 0
    capsys.readouterr()

    result = api.evaluate(inventory, model=exported)

    assert (result["answers"], result["format"]) == (20, "bf16")
    assert result["reward/mean"] == pytest.approx(expected.mean().item())
    assert result["reward/standard_error"] == pytest.approx(expected.std().item() / 20**0.5, abs=1e-6)
    assert capsys.readouterr() == ("", "")


@pytest.mark.long
def test_two_samplers_without_a_trainer_evaluate_the_held_out_rows_in_another_format(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"), validation={"hold_out": 5, "temperature": 1, "answers_per_prompt": 3})
    inventory = write_local_inventory(tmp_path, trainer={"role": "sampler"})
    command = ["rl", "eval", "--node-inventory", inventory]
    result = yeto_json(*command, "--format", "W8A8")
    assert (result["format"], result["rows"], result["answers"]) == ("w8a8", 5, 15)
    assert len(list(tmp_path.glob("store/evaluations/*/answers/*"))) == 5
    assert "There is no format 'w2'" in yeto(*command, "--format", "w2", status=2).stderr


def test_bad_input_raises_the_commands_message(tmp_path):
    with pytest.raises(api.BadInput, match="has no run named 'absent'"):
        api.status("absent", store=f"file://{tmp_path}")
