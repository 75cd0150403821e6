"""The Megatron back end, as whole runs of tiny models."""

import os
import re
import signal

import pytest

from tests.support.cli import status_when, write_job, write_local_inventory, yeto, yeto_json
from yeto import api

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.long]
STAGES = {"backend": "megatron", "pipeline_parallel": 2, "micro_batch_tokens": 16}


def digests(run, step):
    return re.findall(rf"published release {step} .* digest (\w+)", yeto("rl", "logs", run).stdout)


def test_a_run_changes_its_back_end_and_its_layout_and_keeps_its_bytes(tmp_path, tiny):
    write_job(tmp_path, tiny("deep-qwen3_moe"), algorithm={"kl_weight": 0.1}, checkpoint={"every": 1})
    launch = ("rl", "launch", "--node-inventory", write_local_inventory(tmp_path, trainer={"cards": 2}), "--run", "r")
    layouts = [
        {"backend": "megatron", "stage_layers": "[3,1]"},
        {"backend": "fsdp"},
        {"backend": "megatron", "expert_parallel": 2},
    ]
    for number, layout in enumerate(layouts, start=1):
        settings = [word for key, value in layout.items() for word in ("--set", f"trainer.{key}={value}")]
        yeto(*launch, "--set", f"steps={2 * number}", *settings)

    for step in (2, 4):  # one back end trained it, and the other published it again from the checkpoint
        assert len(digests("r", step)) == 2
        assert len(set(digests("r", step))) == 1
    metrics = api.metrics("r")
    assert len(metrics) == 6
    assert all(record["routing/replayed"] == 1 for record in metrics)
    assert metrics[0]["rollout_corr/k3_kl"] < 0.05
    assert yeto_json("rl", "audit", "--deep")["ok"]


def test_a_killed_stage_replays_to_the_same_weights(tmp_path, tiny):
    more = {"steps": 40, "release": {"also": "w4a8", "every": 5}, "checkpoint": {"every": 10}}
    more["rollout"] = {"prompts_per_step": 3}
    write_job(tmp_path, tiny("deep-llama"), algorithm={"name": "sft"}, reward=None, trainer=STAGES, **more)
    inventory = write_local_inventory(tmp_path, trainer={"cards": 2}, samplers=())
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "whole")
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "killed", "--detach")
    status = status_when(inventory, lambda status: status["step"] > 11)
    os.kill(status["islands"][0]["pids"][-1], signal.SIGKILL)
    status = status_when(inventory, lambda status: status["state"] == "finished")

    assert status["islands"][0]["restarts"] == 1
    assert yeto_json("rl", "audit", "--deep")["ok"]
    assert len({api.export(run, tmp_path / run, format="w4a8")["digest"] for run in ("whole", "killed")}) == 1
    losses = [record["sft/loss"] for record in api.metrics("killed")]
    assert losses[-1] < losses[0] / 2


def test_stages_share_their_cards_and_train_lora(tmp_path, tiny):
    write_job(tmp_path, tiny("deep-deepseek_v3"), trainer=STAGES, lora={"rank": 2})
    inventory = write_local_inventory(tmp_path, {"role": "both", "cards": 2}, samplers=())
    plan = yeto_json("rl", "plan", "--node-inventory", inventory, "--verl")
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "r")
    adapter = yeto_json("rl", "export", "r", tmp_path / "adapter", "--adapter")
    assert adapter["parameters"] == plan["trained_parameters"]
    assert yeto_json("rl", "audit", "--deep")["ok"]


def test_certify_compares_megatron_with_transformers_across_two_hosts(pool, tmp_path):
    nodes = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "trainer"}, {"ssh": "n3", "role": "sampler"}]
    command = ("nodes", "certify", "--node-inventory", pool.write_inventory(tmp_path / "nodes.yaml", nodes))
    report = yeto_json(*command, "--backend", "Megatron", "-o", tmp_path / "report.json", prefix=pool.inside("head"))
    assert report["ok"]
    assert len(report["checks"]) == 9
    assert all(found["pipeline_parallel"] == 2 for found in report["megatron"].values())
    assert all(0 < found["gradient_gap"] < 0.1 for found in report["megatron"].values())
