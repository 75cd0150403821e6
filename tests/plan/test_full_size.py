"""The plan's choices for full-sized models, and the rehearsal of the real step with them."""

import functools
import json

import pytest

from tests.support.cli import yeto, yeto_json
from tests.support.full_size import ASCEND, GLM, PPU, QWEN, write_site
from tests.support.models import has_adapters
from tests.support.proofs import proof_in_this_process
from yeto import api
from yeto.families.flops import ForwardFlops
from yeto.modeling.counting import count
from yeto.plan import proving
from yeto.quant.checkpoint import read_config

pytestmark = pytest.mark.skipif(not has_adapters(), reason="the lowest versions neither know GLM nor rehearse")
GLM_ROLLOUT = {"max_prompt_tokens": 2048, "max_new_tokens": 32_768}
QWEN_ROLLOUT = {"max_prompt_tokens": 8192, "max_new_tokens": 32_768, "prompts_per_step": 64}
counted = functools.cache(lambda text: count(json.loads(text)))


@pytest.fixture(autouse=True)
def count_in_this_process(monkeypatch):
    monkeypatch.setattr(proving, "read_proof", proof_in_this_process)


def rehearsed(inventory):
    plan = api.plan(inventory, rehearse=True)
    rehearsal = plan["rehearsal"]
    assert plan["fits"] and plan["device_gib"] == pytest.approx(rehearsal["peak_gib"] + 3, rel=0.15)
    assert 0 < rehearsal["inter_node_bytes"] < rehearsal["collective_bytes"]
    return plan, rehearsal, rehearsal["collective_bytes"] / rehearsal["tokens"]


@pytest.mark.long
def test_glm_trains_on_256_ppus_at_35000_tokens(tmp_path):
    """The default step gives a rank the fewest tokens, and so the most traffic for each."""
    plan, rehearsal, bytes_a_token = rehearsed(write_site(tmp_path, GLM, PPU, 16, rollout=GLM_ROLLOUT))
    assert plan["parameters"] > 310e9 and rehearsal["peak_gib"] + 3 < 96
    assert rehearsal["tokens"] * plan["sequence_parallel"] >= 34_816
    assert rehearsal["operators"] <= 200_000 and bytes_a_token <= 50e6


@pytest.mark.parametrize("trainer", [pytest.param({}, marks=pytest.mark.long), {"sequence_parallel": 4}])
def test_qwen_trains_on_64_ascend_cards_at_41000_tokens(tmp_path, trainer):
    plan, rehearsal, bytes_a_token = rehearsed(
        write_site(tmp_path, QWEN, ASCEND, 4, rollout=QWEN_ROLLOUT, trainer=trainer)
    )
    assert rehearsal["peak_gib"] + 3 < 64 and rehearsal["tokens"] * plan["sequence_parallel"] >= 40_960
    assert rehearsal["operators"] <= 40_000 and bytes_a_token <= 30e6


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
    _, rehearsal, _ = rehearsed(inventory)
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


def test_the_plan_keeps_what_the_job_sets_and_its_own_choice_is_quicker(tmp_path):
    inventory = write_site(tmp_path, GLM, PPU, 16, rollout=GLM_ROLLOUT | {"prompts_per_step": 64})
    chosen = api.plan(inventory)
    fixed = {"expert_parallel": 32, "sequence_parallel": 64, "micro_batch_tokens": 600, "offload": "optimizer"}
    plan = api.plan(inventory, overrides={f"trainer.{key}": value for key, value in fixed.items()})
    assert plan.items() >= fixed.items() and plan["step_s"] > 2 * chosen["step_s"]
    assert chosen["expert_parallel"] > 1 and chosen["sequence_parallel"] > 1 and chosen["step"]["bound"] == "arithmetic"
    assert not api.plan(inventory, overrides={"trainer.expert_parallel": 1, "trainer.sequence_parallel": 1})["fits"]


def test_the_estimate_follows_the_inventorys_speeds(tmp_path):
    def plan(**speeds):
        return api.plan(write_site(tmp_path, QWEN, ASCEND | speeds, 4, rollout=QWEN_ROLLOUT))

    usual, slow_cards, slow_fabric = plan(), plan(tflops=35.4), plan(fabric_gbit_s=5)
    assert slow_cards["step_s"] == pytest.approx(10 * usual["step_s"], rel=0.15)
    assert (usual["step"]["bound"], slow_fabric["step"]["bound"]) == ("arithmetic", "gathering weights")
    assert slow_cards["balance"]["trainer_cards"] > usual["balance"]["trainer_cards"]
    assert usual["balance"]["trainer_cards"] + usual["balance"]["sampler_cards"] == 96


def test_a_trainer_that_may_shrink_gets_a_layout_that_also_works_without_a_node(tmp_path):
    plan = api.plan(write_site(tmp_path, GLM, PPU | {"cards": 8}, 32, rollout=GLM_ROLLOUT, faults={"shrink": True}))
    assert plan["fits"] and 248 % plan["expert_parallel"] == 248 % plan["sequence_parallel"] == 0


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
    assert "bound by" in text and "Rehearsal:" in text and "operators" in text
    assert "rehearsal" not in yeto_json(*command)
