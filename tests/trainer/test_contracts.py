"""What every advantage, loss and model family must do, and how a step is divided."""

import re

import pytest
import torch

from tests.support.runs import a_job, an_answer
from yeto.algorithms.advantages import advantage_function, step_advantages
from yeto.algorithms.losses import LossInputs, loss_function
from yeto.exchange.journal.entries import GroupPlace, Step
from yeto.exchange.samples import Group
from yeto.families import FAMILIES, family_of
from yeto.families.settings import architecture_of
from yeto.families.table import architectures
from yeto.trainer import packing
from yeto.trainer.metrics import WorkCounter
from yeto.trainer.step_plan import plan_step

ALGORITHMS = ["grpo", "dr_grpo", "dapo", "gspo"]


def group_of(*rewards, prompt=0):
    return Group(prompt=prompt, prompt_tokens=[1], answers=[an_answer(reward=reward) for reward in rewards])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_advantage_ranks_answers_by_reward_and_is_zero_where_they_tie(name):
    advantage = advantage_function(a_job(algorithm={"name": name}))
    low, high, middle = advantage(group_of(0, 1, 0.25))
    assert low < middle < 0 < high and advantage(group_of(0.1, 0.1, 0.1)) == [0, 0, 0]


def test_a_step_uses_the_advantages_that_the_journal_has():
    places = [GroupPlace(prompt=prompt, shard="s", position=prompt) for prompt in (4, 5)]
    step = Step(step=1, lr=0, groups=places, positions={}, advantages=[[1, 2], [3, 4]])
    groups = [group_of(0, 1, prompt=5)]
    assert step_advantages(step, groups, a_job()) == [[3, 4]]
    job = a_job(algorithm={"name": "dr_grpo"})
    assert step_advantages(step.model_copy(update={"advantages": []}), groups, job) == [[-0.5, 0.5]]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_on_policy_every_loss_gives_the_policy_gradient(name):
    log_probs = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True)
    advantages = torch.tensor([2.0, 2.0, -1.0])
    old = log_probs.detach()
    inputs = LossInputs(log_probs, old, old, None, torch.ones(3), advantages, torch.ones(3), torch.tensor([0, 0, 1]))
    output = loss_function(a_job(algorithm={"name": name}).algorithm)(inputs)
    output.loss.sum().backward()
    assert torch.equal(log_probs.grad, -advantages)
    assert {values.shape for values in (output.loss, *output.metrics.values())} == {(3,)}


MIXTURES = [name for name, architecture in architectures().items() if architecture.experts]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_with_a_file_is_in_the_table(name):
    assert any(architecture_of({"model_type": spelling}) for spelling in (name, f"{name}_text"))
    assert not FAMILIES[name].can_pack({"model_type": name, "attn_logit_softcapping": 30})


def test_a_family_quantizes_its_experts_and_never_its_router():
    assert len(MIXTURES) > 50
    for name in MIXTURES:
        config = {"model_type": name, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        family = family_of(config)
        assert family.expert_layout(config) == (4, 2, 8)
        block = f"model.layers.0.{family.block}".removesuffix(".")
        for scheme in ("w4a8", "w8a8"):
            pattern = re.compile("|".join(family.quantized_modules(config, scheme)))
            # vLLM-Ascend asks for this name, whatever the checkpoint has.
            assert pattern.match(f"{block}.experts.0.gate_proj"), name
            assert not pattern.match(f"{block}.{family.router}".removesuffix(".weight")), name


def test_a_dense_architecture_has_no_experts_whatever_its_config_says():
    config = {"model_type": "llama", "num_experts": 4}
    assert family_of(config).expert_layout(config) is None


def test_packing_tries_few_pass_counts(monkeypatch):
    """Sequences just over half of the budget need nearly twice the passes that their tokens suggest."""
    tries = []
    fill_bins = packing._fill_bins
    monkeypatch.setattr(packing, "_fill_bins", lambda *arguments: tries.append(1) or fill_bins(*arguments))
    [batches] = packing.assign_micro_batches([packing.PackedGroup([0] * 1100)] * 2048, ranks=1, budget=2048)
    assert len(batches) == 2048 and len(tries) < 15


def test_a_large_budget_leaves_no_rank_idle_and_the_mfu_counts_only_what_ran():
    def group(rewards):
        return Group(prompt=0, prompt_tokens=[1] * 10, answers=[an_answer([2] * 301, reward) for reward in rewards])

    job = a_job()
    plans = plan_step(
        [group([0, 1, 0, 1]), group([1, 1, 1, 1])], [[-1, 1, -1, 1], [0] * 4], job, ranks=4, budget=10_000
    )
    assert [[batch.shapes for batch in plan.mini_batches[0].learning] for plan in plans] == [[[(10, [300])]]] * 4

    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "vocab_size": 5}
    work = WorkCounter(config, {"model.layers.0.mlp.up_proj.weight": 1000}, job)
    sequence = 2 * 1000 * 310 + 2 * 5 * 8 * 301 + 4 * 8 * (310 * 311 // 2)
    assert work(plans) == 4 * 3 * sequence
