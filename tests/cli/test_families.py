"""Each family through the real loop, in the precision of a card and of a processor."""

import gzip
import json

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.models import MIXTURES, has_adapters, tensors_of
from tests.support.runs import open_run
from yeto.quant.api import compare, requant

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.mark.skipif(not has_adapters(), reason="the lowest transformers has no glm5_next")
@pytest.mark.long
def test_glm_trains_in_bf16_with_divided_experts_and_resumes_under_another_layout(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("YETO_CPU_BF16", "1")
    base = tiny("glm5_next")
    layout = {"expert_parallel": 2, "sequence_parallel": 2, "profile_steps": 2}
    rollout = {"prompts_per_step": 3, "answers_per_prompt": 6, "max_new_tokens": 6, "staleness": 0}
    write_job(tmp_path, base, steps=2, rollout=rollout, trainer=layout, checkpoint={"every": 2})
    launch = ["rl", "launch", "--node-inventory", write_local_inventory(tmp_path, {"cards": 2}), "--run", "glm"]

    yeto(*launch)

    for metrics in yeto_json("rl", "metrics"):
        assert metrics["actor/grad_norm"] > 0
        assert metrics["rollout_corr/k3_kl"] < 0.01
        assert metrics["routing/replayed"] == 1
        assert 0 < metrics["perf/mfu/done"] < metrics["perf/mfu/actor"]
        assert metrics["perf/peak_memory_gib"] > 0.1
        assert metrics["perf/planned_memory_gib"] > 0.1
    sampler = yeto_json("rl", "status")["islands"][1]
    assert 0 < metrics["timing_s/replica_pause"] < metrics["timing_s/release_to_replicas"]
    assert sampler["reload"] == "in-place"
    assert 0 < sampler["pauses_s"][0] < sampler["release_s"]
    assert "kernel for grouped product: torch grouped_mm" in yeto("rl", "logs").stdout
    run = open_run(tmp_path / "store", "glm")
    events = json.loads(gzip.decompress(run.store.get(run.profile_key(2))))["traceEvents"]
    assert "aten::_grouped_mm" in {event.get("name") for event in events}
    assert not run.store.get(run.profile_key(1))
    yeto("rl", "export", "glm", tmp_path / "trained")
    trained = tensors_of(tmp_path / "trained")
    moved = [name for name, tensor in tensors_of(base).items() if not tensor.equal(trained[name])]
    assert all(any(part in name for name in moved) for part in ("A_log", "conv1d", "gate.weight", "experts.3."))

    # With a rate of 0, the next release holds just what the checkpoint did.
    write_job(tmp_path, base, steps=3, rollout=rollout, optimizer={"lr": 0})
    write_local_inventory(tmp_path)
    yeto(*launch)
    assert "restored checkpoint 2" in yeto("rl", "logs").stdout
    assert yeto_json("rl", "export", "glm", tmp_path / "resumed")["step"] == 3
    assert all(tensor.equal(trained[name]) for name, tensor in tensors_of(tmp_path / "resumed").items())


@pytest.mark.long
@pytest.mark.parametrize("bf16", ["1", "0"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", *MIXTURES])
def test_the_trainer_agrees_with_the_sampler_and_learns(tmp_path, tiny, monkeypatch, family, bf16):
    monkeypatch.setenv("YETO_CPU_BF16", bf16)
    write_job(tmp_path, tiny(family), steps=1)
    yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path))
    [metrics] = yeto_json("rl", "metrics")
    assert metrics.get("routing/replayed") == (1 if family in MIXTURES else None)
    assert metrics["rollout_corr/k3_kl"] < 0.01
    assert metrics["release/changed_codes"] > 0


@pytest.mark.long
def test_an_fp8_run_trains_on_its_grid_and_releases_what_requant_would_write(tmp_path, tiny):
    rollout = {"prompts_per_step": 3, "answers_per_prompt": 6, "max_new_tokens": 6, "staleness": 0}
    write_job(tmp_path, tiny("qwen3_moe"), steps=2, rollout=rollout)
    inventory = write_local_inventory(tmp_path, samplers=[{"format": "fp8"}])
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "fp8")

    for metrics in yeto_json("rl", "metrics"):
        assert metrics["rollout_corr/k3_kl"] < 0.005
        assert metrics["release/changed_codes"] > 0
        assert metrics["routing/replayed"] == 1
    yeto("rl", "export", "fp8", tmp_path / "trained", "--masters")
    yeto("rl", "export", "fp8", tmp_path / "served", "--format", "fp8")
    requant(tmp_path / "trained", tmp_path / "converted", scheme="fp8")
    assert compare(tmp_path / "served", tmp_path / "converted").identical
