"""The plan's choices for full-sized models, and the rehearsal of the real step with them."""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from tests.support.cli import yeto, yeto_json
from tests.support.full_size import ASCEND, GLM, PPU, QWEN, QWEN_235B, QWEN_HALF_B, write_site
from tests.support.model_checks import check_in_this_process
from tests.support.models import has_adapters
from tools import bench_ceiling
from tools.runs import ROOT
from yeto import api
from yeto.families.flops import ForwardFlops
from yeto.modeling.structure.parameter_count import count
from yeto.plan import model_check
from yeto.quant.files.checkpoint import read_config

pytestmark = pytest.mark.skipif(not has_adapters(), reason="the lowest versions neither know GLM nor rehearse")
GLM_ROLLOUT = {"max_prompt_tokens": 2048, "max_new_tokens": 32_768}
QWEN_ROLLOUT = {"max_prompt_tokens": 8192, "max_new_tokens": 32_768, "prompts_per_step": 64}
counted = functools.cache(lambda text: count(json.loads(text)))


@pytest.fixture(autouse=True)
def count_in_this_process(monkeypatch):
    monkeypatch.setattr(model_check, "read_model_check", check_in_this_process)


def rehearsed(inventory, **overrides):
    plan = api.plan(inventory, overrides=overrides, rehearse=True)
    rehearsal = plan["rehearsal"]
    assert plan["fits"]
    assert plan["device_gib"] == pytest.approx(rehearsal["peak_gib"] + 3, rel=0.15)
    assert 0 < rehearsal["inter_node_bytes"] < rehearsal["collective_bytes"]
    return plan, rehearsal, rehearsal["collective_bytes"] / rehearsal["tokens"]


@pytest.mark.long
def test_glm_trains_on_256_ppus_at_35000_tokens(tmp_path):
    """The default step gives a rank the fewest tokens, and so the most traffic for each."""
    plan, rehearsal, bytes_a_token = rehearsed(write_site(tmp_path, GLM, PPU, 16, rollout=GLM_ROLLOUT))
    assert plan["parameters"] > 310e9
    assert rehearsal["peak_gib"] + 3 < 96
    assert rehearsal["tokens"] * plan["sequence_parallel"] >= 34_816
    assert rehearsal["operators"] <= 200_000
    assert bytes_a_token <= 50e6


@pytest.mark.long
@pytest.mark.parametrize("trainer", [{}, {"sequence_parallel": 4}])
def test_qwen_trains_on_64_ascend_cards_at_41000_tokens(tmp_path, trainer):
    plan, rehearsal, bytes_a_token = rehearsed(
        write_site(tmp_path, QWEN, ASCEND, 4, rollout=QWEN_ROLLOUT, trainer=trainer)
    )
    assert rehearsal["peak_gib"] + 3 < 64
    assert rehearsal["tokens"] * plan["sequence_parallel"] >= 40_960
    assert rehearsal["operators"] <= 40_000
    assert bytes_a_token <= 30e6


def test_short_answers_share_a_pass_and_the_counted_flops_are_the_rehearsed_ones(tmp_path):
    config = QWEN | {"text_config": QWEN["text_config"] | {"num_hidden_layers": 4}}
    rollout = {"max_prompt_tokens": 512, "max_new_tokens": 192, "prompts_per_step": 512}
    trainer = {
        "activation_checkpointing": False,
        "micro_batch_tokens": 16_384,
        "sequence_parallel": 1,
        "offload": "full",
    }
    inventory = write_site(tmp_path, config, ASCEND, 4, rollout=rollout, trainer=trainer, algorithm={"kl_weight": 0.1})
    plan, rehearsal, _ = rehearsed(inventory)
    unrehearsed_s = api.plan(inventory)["step"]["seconds"]["memory traffic"]
    assert plan["step"]["traffic_scale"] == pytest.approx(1, abs=0.25)
    assert plan["step"]["seconds"]["memory traffic"] == pytest.approx(
        plan["step"]["traffic_scale"] * unrehearsed_s, rel=0.002
    )
    assert (rehearsal["sequences"], rehearsal["tokens"]) == (64, 16_384)
    trees = [(512, [192] * 8)] * 8
    head_again = 2 * 151_936 * 2048 * 12_288  # the logits are computed twice
    forward = ForwardFlops(config, counted(json.dumps(config)).elements())(trees)
    assert 3 * forward + head_again == pytest.approx(rehearsal["flops"], rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        *("Qwen--Qwen3-235B-A22B", "Qwen--Qwen3-30B-A3B-FP8", "Qwen3.5-18B-REAP-A3B-Coding"),
        *("deepseek-ai--DeepSeek-V3", "deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5.2"),
    ],
)
def test_each_other_published_architecture_rehearses(shared, tmp_path, model):
    config = read_config(shared / "data/model-configs" / model)
    rehearsed(write_site(tmp_path, config, PPU, 32, rollout=GLM_ROLLOUT))


@functools.cache
def best_mfu(case):
    with tempfile.TemporaryDirectory() as scratch:
        plan = bench_ceiling.rehearsed(case, Path(scratch))
    assert plan["fits"]
    assert plan["device_gib"] == pytest.approx(plan["rehearsal"]["peak_gib"] + 3, rel=0.15)
    return plan["rehearsal"]["best_mfu"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "goal"),
    [
        *(("Qwen3-8B w8a8", 0.55), ("Qwen3-8B bf16", 0.58), ("Qwen3-1.7B w8a8", 0.48), ("Llama-3.1-8B w8a8", 0.55)),
        *(("Qwen3-30B-A3B w8a8", 0.42), ("Qwen3-30B-A3B bf16", 0.44), ("Mixtral-8x7B w8a8", 0.42)),
        ("GLM-5.3-Flash w4a8", 0.35),
    ],
)
def test_the_planned_step_could_reach_its_goal(case, goal):
    assert best_mfu(case) >= goal


@pytest.mark.long
@pytest.mark.parametrize("model", ["Qwen3-8B", "Qwen3-30B-A3B"])
def test_training_on_the_grid_costs_five_percent_at_most(model):
    assert best_mfu(f"{model} bf16") <= 1.05 * best_mfu(f"{model} w8a8")


def test_the_plan_keeps_what_the_job_sets_and_its_own_choice_is_quicker(tmp_path):
    inventory = write_site(tmp_path, GLM, PPU, 16, rollout=GLM_ROLLOUT | {"prompts_per_step": 64})
    chosen = api.plan(inventory)
    fixed = {"expert_parallel": 32, "sequence_parallel": 64, "micro_batch_tokens": 600, "offload": "optimizer"}
    plan = api.plan(inventory, overrides={f"trainer.{key}": value for key, value in fixed.items()})
    assert plan.items() >= fixed.items()
    assert plan["step_s"] > 2 * chosen["step_s"]
    assert chosen["expert_parallel"] > 1
    assert chosen["sequence_parallel"] > 1
    assert chosen["step"]["bound"] == "arithmetic"
    assert not api.plan(inventory, overrides={"trainer.expert_parallel": 1, "trainer.sequence_parallel": 1})["fits"]


def test_the_estimate_follows_the_inventorys_speeds(tmp_path):
    def plan(**speeds):
        return api.plan(write_site(tmp_path, QWEN, ASCEND | speeds, 4, rollout=QWEN_ROLLOUT))

    usual, slow_cards, slow_fabric = plan(), plan(tflops=35.4, memory_gb_s=160), plan(fabric_gbit_s=5)
    assert slow_cards["step_s"] == pytest.approx(10 * usual["step_s"], rel=0.15)
    assert (usual["step"]["bound"], slow_fabric["step"]["bound"]) == ("arithmetic", "gathering weights")
    assert usual["balance"]["trainer_cards"] + usual["balance"]["sampler_cards"] == 96


def test_a_trainer_that_may_shrink_gets_a_layout_that_also_works_without_a_node(tmp_path):
    plan = api.plan(write_site(tmp_path, GLM, PPU | {"cards": 8}, 32, rollout=GLM_ROLLOUT, faults={"shrink": True}))
    assert plan["fits"]
    assert 248 % plan["expert_parallel"] == 248 % plan["sequence_parallel"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert_parallel": 3}, "does not divide the trainer's 256 ranks"),
        ({"expert_parallel": 64}, "does not divide the 288 experts"),
        ({"expert_parallel": 32, "shard_ranks": 16}, "does not divide the 16 trainer.shard_ranks"),
        ({"sequence_parallel": 128}, "does not divide its 64 heads"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(tmp_path, settings, message):
    with pytest.raises(api.BadInput, match=message):
        api.plan(write_site(tmp_path, GLM, PPU, 16, trainer=settings))


@pytest.mark.long
def test_the_command_prints_the_bound_and_the_rehearsal(tmp_path):
    config = QWEN | {"text_config": QWEN["text_config"] | {"num_hidden_layers": 2}}
    command = ["rl", "plan", "--node-inventory", write_site(tmp_path, config, ASCEND, 1)]
    text = yeto(*command, "--rehearse").stdout
    assert "bound by" in text
    assert "Rehearsal:" in text
    assert "operators" in text
    assert "rehearsal" not in yeto_json(*command)


@pytest.mark.long
def test_siirls_quick_start_rehearses_on_one_node(tmp_path):
    write_site(tmp_path, QWEN_HALF_B, ASCEND, 1)
    plan = api.plan(
        ROOT / "examples/siirl-gsm8k/nodes.yaml", overrides={"model": str(tmp_path / "model")}, rehearse=True
    )
    assert plan["fits"]
    assert plan["parameters"] == 494_032_768
    assert plan["samplers"][0]["takes_turns"]
    runtimes = 6  # the trainer's, and the sleeping engine's
    assert plan["device_gib"] == pytest.approx(plan["rehearsal"]["peak_gib"] + runtimes, rel=0.15)


def test_lora_saves_the_trainer_12_bytes_a_parameter(tmp_path):
    inventory = write_site(tmp_path, QWEN_235B, PPU, 16, trainer={"offload": "none"})
    full, lora = (api.plan(inventory, overrides=overrides) for overrides in ({}, {"lora.rank": 16}))
    masters = [plan["modes"]["none"]["device"]["masters and optimizer"] for plan in (full, lora)]
    assert (masters[0] - masters[1]) * 2**30 * 256 / full["parameters"] >= 12


@pytest.mark.long
def test_stages_send_a_third_of_fsdps_bytes_between_nodes_at_most(tmp_path):
    write_site(tmp_path, QWEN_235B, ASCEND, 1)
    inventory = ROOT / "examples/qwen3-235b-ascend/nodes.yaml"
    plan, staged, _ = rehearsed(inventory, model=str(tmp_path / "model"))
    _, sharded, _ = rehearsed(inventory, model=str(tmp_path / "model"), **{"trainer.backend": "fsdp"})
    assert (plan["parameters"], plan["ranks"]) == (235_093_634_560, 128)
    assert staged["inter_node_bytes_per_token"] <= sharded["inter_node_bytes_per_token"] / 3
    states_and_gradients = 2 * 2 * 4096  # in BF16, at each of the seven places where a token changes node
    assert staged["inter_node_bytes_per_token"] >= 7 * states_and_gradients


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {"trainer": {"stage_layers": [1, 5], "sequence_parallel": 1}, "algorithm": {"kl_weight": 0.1}},
        {"trainer": {"pipeline_parallel": 2, "expert_parallel": 4, "offload": "optimizer"}},
        {"trainer": {"pipeline_parallel": 2}, "lora": {"rank": 16}},
    ],
)
def test_the_fullest_stage_rehearses_as_planned(tmp_path, keys):
    keys = keys | {"trainer": keys["trainer"] | {"backend": "megatron"}}
    config = QWEN_235B | {"num_hidden_layers": 6}
    plan, rehearsal, _ = rehearsed(write_site(tmp_path, config, ASCEND, 2, rollout=GLM_ROLLOUT, **keys))
    assert plan["stage_layers"][rehearsal["stage"]] == max(plan["stage_layers"])


def test_the_plan_sizes_stages_and_prefers_them_on_a_slow_fabric(tmp_path):
    def plan(gigabits, **trainer):
        rollout = GLM_ROLLOUT | {"prompts_per_step": 64}
        node = ASCEND | {"fabric_gbit_s": gigabits}
        return api.plan(write_site(tmp_path, QWEN_235B, node, 8, rollout=rollout, trainer=trainer))

    assert plan(100)["faster_backend"] == "megatron"
    staged = plan(50, backend="megatron")
    layers = staged["stage_layers"]
    assert sum(layers) == 94
    assert len(layers) == staged["pipeline_parallel"] >= 8
    assert layers[-1] < layers[0]
    assert staged["backends"]["fsdp"]["step_s"] > 1.5 * staged["step_s"]
    assert list(staged["modes"]) == ["none", "optimizer"]

    fixed = {"pipeline_parallel": 8, "sequence_parallel": 16, "micro_batch_tokens": 2176, "mini_batches": 64}
    starved = plan(1600, backend="megatron", **fixed)  # 8 passes in 8 stages
    assert starved["idle_share"] == pytest.approx(7 / 15, abs=0.03)
    assert starved["faster_backend"] == "fsdp"


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (QWEN, {}, "has no layers for a qwen3_vl_moe model.* Use `trainer.backend: fsdp`"),
        (QWEN_235B | {"attention_bias": True}, {}, "attention_bias. Use `trainer.backend: fsdp`"),
        (QWEN_235B, {"pipeline_parallel": 3}, "pipeline_parallel is 3, which does not divide the trainer's 128"),
        (QWEN_235B, {"pipeline_parallel": 128}, "has only 94 layers"),
        (QWEN_235B, {"pipeline_parallel": 8, "expert_parallel": 32}, "expert_parallel times the stages is 256"),
        (QWEN_235B, {"stage_layers": [47, 46]}, "add up to 93"),
        (QWEN_235B, {"stage_layers": [47, 47], "pipeline_parallel": 4}, "each of the 4 stages"),
        (QWEN_235B, {"offload": "full"}, "cannot be `full` with `megatron`"),
        (QWEN_235B, {"shard_ranks": 16}, "is for the backend `fsdp`"),
        (QWEN_235B, {"backend": "fsdp", "pipeline_parallel": 2}, "needs `trainer.backend: megatron`"),
    ],
)
def test_what_megatron_cannot_do_is_refused_by_name(tmp_path, config, settings, message):
    with pytest.raises(api.BadInput, match=message):
        api.plan(write_site(tmp_path, config, ASCEND, 8, trainer={"backend": "megatron"} | settings))
