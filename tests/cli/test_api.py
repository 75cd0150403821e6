"""`yeto.api`, as a program uses it."""

import asyncio
import json

import pytest
import torch
import transformers

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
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
        answer = model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
        shares.append(sum(map(str.isdigit, tokenizer.decode(answer, skip_special_tokens=True))) / 6)
    return shares


def test_a_program_trains_exports_and_evaluates_and_gets_what_json_prints(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setenv("YETO_CPU_BF16", "0")  # so that greedy answers equal the reference's
    write_job(tmp_path, tiny("llama"))
    inventory = write_local_inventory(tmp_path, samplers=[{"format": "bf16"}])
    store = f"file://{tmp_path}/store"
    overrides = {"steps": 5, "optimizer.lr": 2e-2, "data": tmp_path / "rows.jsonl"}
    assert api.plan(inventory) == yeto_json("rl", "plan", "--node-inventory", inventory)
    assert api.launch(inventory, overrides=overrides, dry_run=True)["job"]["optimizer"]["lr"] == 2e-2

    lines = []

    async def in_a_notebook():
        return api.launch(inventory, run="r", overrides=overrides, progress=lines.append)

    assert asyncio.run(in_a_notebook())["state"] == "finished" and "step 5/5" in lines
    assert api.status("r", store=store) == yeto_json("rl", "status", "r") == api.stop("r")
    assert api.metrics("r", store=store) == yeto_json("rl", "metrics", "r")
    assert api.export("r", tmp_path / "trained")["step"] == 5
    assert api.requant(tmp_path / "trained", tmp_path / "converted", scheme="w8a8")["complete"]

    prompts = [json.loads(line)["prompt"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    expected = torch.tensor(greedy_digit_shares(tmp_path / "trained", prompts))
    capsys.readouterr()
    result = api.evaluate(inventory, model=tmp_path / "trained")
    assert (result["answers"], result["format"]) == (20, "bf16") and expected.sum() > 0
    assert result["reward/mean"] == pytest.approx(expected.mean().item())
    assert result["reward/standard_error"] == pytest.approx(expected.std().item() / 20**0.5, abs=1e-6)
    assert capsys.readouterr() == ("", "")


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
