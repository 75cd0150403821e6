"""An SFT run without a sampler, and a run that has it as its teacher."""

import json

import pytest
import torch
import transformers

from tests.support.cli import SUMS, write_local_inventory, write_sft_job, yeto, yeto_json
from tests.support.models import load_reference
from yeto import api
from yeto.pool.home import cache_folder


def own_exports(folder):
    """Variables for a cache that has no fetched run yet, and still has the model checks, which take seconds."""
    (folder / "yeto").mkdir()
    (folder / "yeto/censuses").symlink_to(cache_folder() / "censuses")
    return {"XDG_CACHE_HOME": str(folder)}


def plain_loss(folder):
    """transformers' own loss, by `labels`, on what a sampler would have to say after its prompt."""
    model = load_reference(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = tokens = 0
    for prompt, answer in SUMS:
        # The tiny models' template ends a prompt and a finished turn alike, with "=".
        asked = tokenizer.encode(f"<s>{prompt}=", add_special_tokens=False)
        said = [*tokenizer.encode(f"{answer}=", add_special_tokens=False), tokenizer.eos_token_id]
        loss = model(torch.tensor([asked + said]), labels=torch.tensor([[-100] * len(asked) + said])).loss
        total += loss.item() * len(said)
        tokens += len(said)
    return total / tokens


@pytest.fixture(scope="module", autouse=True)
def sft_output(module_folder, tiny):
    # Other prompts, which this template writes in the training rows' very tokens. So the two losses must agree.
    held_out = [
        {"prompt": [{"role": "user", "content": part} for part in (prompt[:1], prompt[1:])], "answer": answer}
        for prompt, answer in SUMS
    ]
    (module_folder / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    validation = {"data": "held.jsonl", "every": 20}
    write_sft_job(module_folder, tiny("llama"), validation=validation, checkpoint={"best": True})
    inventory = write_local_inventory(module_folder, samplers=())
    yeto("nodes", "check", "--offline", "--node-inventory", inventory)
    return yeto("rl", "launch", "--node-inventory", inventory, "--run", "warm").stdout


@pytest.fixture(scope="module")
def losses():
    return [record["sft/loss"] for record in api.metrics("warm")]


@pytest.fixture(scope="module")
def held_out_losses():
    return {record["step"]: record["loss"] for record in api.metrics("warm", validation=True)}


def test_sft_needs_no_sampler_and_its_loss_is_transformers_own(losses, tiny):
    assert losses[0] == pytest.approx(plain_loss(tiny("llama")), rel=0.005)


def test_the_sft_loss_falls(losses):
    assert losses[-1] < 0.1 * losses[0]


def test_an_sft_launch_prints_the_loss_and_no_reward(sft_output):
    assert "step 40/40  loss 0." in sft_output
    assert "reward" not in sft_output


def test_the_held_out_loss_is_computed_as_the_training_loss_is(losses, held_out_losses):
    assert list(held_out_losses) == [0, 20, 40]
    assert held_out_losses[20] == pytest.approx(losses[20], rel=0.02)


def test_the_best_export_has_the_lowest_held_out_loss(held_out_losses, tmp_path):
    printed = yeto("rl", "export", "warm", tmp_path / "best", "--step", "best").stdout
    assert "Wrote step 40" in printed
    assert "Held-out loss" in printed
    assert held_out_losses[40] == pytest.approx(plain_loss(tmp_path / "best"), rel=0.05)


def test_the_audit_counts_every_sft_row():
    assert yeto_json("rl", "audit", "warm", "--deep")["trained"] == 400


def test_an_sft_report_has_the_held_out_loss(tmp_path):
    yeto("rl", "report", "warm", "--output", tmp_path / "report.html")
    assert "Loss on held-out rows" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_a_run_teaches_the_next(module_folder, tiny, tmp_path):
    rollout = {"prompts_per_step": 10, "answers_per_prompt": 8, "max_new_tokens": 4, "staleness": 0}
    job = {"algorithm": {"name": "distill"}, "teacher": "warm", "rollout": rollout, "steps": 100}
    job["optimizer"] = {"lr": 0.006, "schedule": "linear"}  # at a constant rate, the last steps' distances jump about
    write_sft_job(module_folder, tiny("llama"), **job)
    launch = ("rl", "launch", "--node-inventory", module_folder / "nodes.yaml", "--run", "pupil")
    assert "there is no sampler" in yeto(*launch, status=2).stderr
    write_local_inventory(module_folder, samplers=[{"format": "bf16"}])

    said = yeto(*launch, env=own_exports(tmp_path)).stderr

    assert "Fetching step 40 of the run warm, as the teacher" in said
    distances = [record["distill/kl"] for record in api.metrics("pupil")]
    assert sum(distances[-5:]) < 0.6 * sum(distances[:5])
    assert yeto_json("rl", "audit", "pupil")["ok"]
