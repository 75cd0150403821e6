"""SFT, LoRA, distillation and users' losses, each as a whole run of a tiny model."""

import json
import os
import re
import shutil
import signal

import peft
import pytest
import torch
from PIL import Image

from tests.support.cli import status_when, write_job, write_local_inventory, write_sft_job, yeto, yeto_json
from tests.support.models import load_reference, rewrite, tensors_of
from tests.support.vision import OPTIONS, save_tiny_vlm
from tools.runs import ROOT
from yeto import api
from yeto.exchange.records import decode
from yeto.exchange.samples import Group

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.mark.long
def test_sft_on_the_grid_replays_after_a_kill_to_the_same_weights(tmp_path, tiny):
    more = {"steps": 150, "release": {"also": "w4a8", "every": 5}, "checkpoint": {"every": 20}}
    write_sft_job(tmp_path, tiny("qwen3_moe"), rollout={"prompts_per_step": 4}, validation={"hold_out": 2}, **more)
    inventory = write_local_inventory(tmp_path, trainer={"cards": 2})  # its sampler is left alone
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "whole")
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "killed", "--detach")
    status = status_when(inventory, lambda status: status["step"] > 25)
    [trainer] = status["islands"]
    assert status["grid"] == "w4a8"
    assert trainer["state"] == "running"
    os.kill(trainer["pids"][-1], signal.SIGKILL)
    status = status_when(inventory, lambda status: status["state"] == "finished")

    assert status["islands"][0]["restarts"] == 1
    assert yeto_json("rl", "audit", "--deep")["ok"]
    digests = {api.export(run, tmp_path / run, format="w4a8")["digest"] for run in ("whole", "killed")}
    assert len(digests) == 1
    assert api.metrics("killed", validation=True) == api.metrics("whole", validation=True)


@pytest.mark.long
def test_sft_learns_what_only_the_image_tells(tmp_path):
    settings = {"prompts": {"image_options": OPTIONS}, "rollout": {"prompts_per_step": 2}, "steps": 60}
    write_sft_job(tmp_path, save_tiny_vlm(tmp_path / "model"), **settings)
    for colour in ("black", "white"):
        Image.new("RGB", (90, 60), colour).save(tmp_path / f"{colour}.png")
    rows = [{"prompt": "Colour?", "answer": colour, "images": [f"{colour}.png"]} for colour in ("black", "white")]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path, samplers=()), "--run", "r")
    assert api.metrics("r")[-1]["sft/loss"] < 0.1  # a blind model cannot go below log(2) / 2


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_lora_trains_with_a_users_loss_and_its_adapter_loads_in_peft(tmp_path, tiny, family):
    code = ROOT / "examples/own-loss/algorithm.py"
    algorithm = {"loss": f"{code}:clipped_loss", "advantage": f"{code}:above_the_median"}
    write_job(tmp_path, tiny(family), lora={"rank": 2}, algorithm=algorithm, trainer={"fp32_head": True})
    inventory = write_local_inventory(tmp_path, trainer={"cards": 2})
    plan = yeto_json("rl", "plan", "--node-inventory", inventory, "--rehearse")

    yeto("rl", "launch", "--node-inventory", inventory, "--run", "r")
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "r", "--set", "steps=4")

    metrics = api.metrics("r")
    assert all(record["loss_extra/ratio"] == 1 and record["rollout_corr/k3_kl"] < 0.3 for record in metrics)
    samples = yeto_json("rl", "samples")[:6]
    middle = sum(sorted(sample["reward"] for sample in samples)[2:4]) / 2
    assert [sample["advantage"] for sample in samples] == pytest.approx([each["reward"] - middle for each in samples])
    assert yeto_json("rl", "audit", "--deep")["ok"]
    adapter = yeto_json("rl", "export", "r", tmp_path / "adapter", "--adapter")
    assert adapter["parameters"] == plan["trained_parameters"] < plan["parameters"] / 4
    api.export("r", tmp_path / "merged", masters=True)
    by_peft = peft.PeftModel.from_pretrained(load_reference(tiny(family)), tmp_path / "adapter").merge_and_unload()
    base = load_reference(tiny(family)).state_dict()
    for name, weight in load_reference(tmp_path / "merged").state_dict().items():
        torch.testing.assert_close(by_peft.state_dict()[name], weight, rtol=2**-8, atol=1e-6)
        is_adapted = ("proj" in name and "bias" not in name) or "shared_expert_gate" in name
        assert torch.equal(weight, base[name]) != is_adapted, name
    assert tensors_of(tmp_path / "merged").keys() == tensors_of(tiny(family)).keys()


def test_a_teacher_or_a_loss_that_cannot_work_is_refused_at_launch(tmp_path, tiny):
    teacher = rewrite(tiny("llama"), tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "mine.py").write_text("def advantage(rewards):\n    return [r / (max(rewards) - 1) for r in rewards]")
    write_job(tmp_path, tiny("llama"))
    launch = ("rl", "launch", "--dry-run", "--node-inventory", write_local_inventory(tmp_path), "--set")
    assert "the teacher has another vocabulary" in yeto(*launch, f"teacher={teacher}", status=2).stderr
    assert "ZeroDivisionError" in yeto(*launch, "algorithm.advantage=mine.py:advantage", status=2).stderr
    assert "sft samples nothing" in yeto(*launch, "algorithm.name=sft", status=2).stderr


@pytest.mark.long
def test_a_teachers_island_gives_the_scores_of_the_teacher_itself_and_a_replay_gets_them_again(tmp_path, tiny):
    teacher = rewrite(tiny("qwen2"), tmp_path / "teacher")
    rollout = {"prompts_per_step": 3, "answers_per_prompt": 2, "max_new_tokens": 5, "staleness": 0}
    algorithm = {"name": "distill"}
    write_sft_job(tmp_path, tiny("llama"), algorithm=algorithm, teacher=str(teacher), rollout=rollout, steps=4)
    teachers = [{"name": f"teacher-{number}", "role": "teacher"} for number in range(2)]
    inventory = write_local_inventory(tmp_path, {"cards": 2}, [{"format": "bf16"}], teachers)
    launch = ("rl", "launch", "--node-inventory", inventory, "--run", "r")
    assert "only at a temperature of 1" in yeto(*launch, "--set", "rollout.temperature=0.7", status=2).stderr

    yeto(*launch)

    stored = tmp_path / "store/runs/r"
    reference = load_reference(teacher)
    gaps = []
    for file in sorted(stored.glob("shards/*/*/*"))[:3]:
        group = decode(Group, file.read_bytes(), file.name)
        for answer in group.answers:
            logits = reference(torch.tensor([group.prompt_tokens + answer.tokens])).logits[0]
            taught = logits[len(group.prompt_tokens) - 1 : -1].log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
            gaps += (torch.tensor(answer.logprobs) - taught).tolist()
    assert api.metrics("r")[0]["distill/kl"] == pytest.approx(sum(gaps) / len(gaps), abs=0.02)
    assert [island["role"] for island in api.status("r")["islands"]] == ["trainer", "sampler", "teacher", "teacher"]
    assert yeto("rl", "logs", "r").stdout.count("starting the engine") == 3

    first, second, *_ = sorted(stored.glob("teacher-scores/*/*/*"))
    shutil.rmtree(stored / "checkpoints")  # so that the resume replays
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    yeto(*launch, "--set", "steps=5")
    republished = re.findall(r"published release 4 .* digest (\w+)", yeto("rl", "logs", "r").stdout)
    assert len(republished) == 2
    assert len(set(republished)) == 1
    [problem] = yeto_json("rl", "audit", "--deep", status=1)["problems"]
    assert re.search(r"checkpoints/0+4-\d+/CHECKPOINT.json is missing", problem)  # the one that was removed
