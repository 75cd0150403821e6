"""The newer losses, by worked values, and what a user's own may get wrong."""

import pytest
import torch

from tests.support.runs import an_answer
from yeto.algorithms.advantages import advantages_of_step
from yeto.algorithms.losses import LossInputs, policy_loss
from yeto.algorithms.objectives.policy_gradient import teacher_advantages
from yeto.algorithms.own_loss import try_loss
from yeto.config.algorithm import AlgorithmConfig
from yeto.config.job import Job
from yeto.config.job_file import job_warnings
from yeto.exchange.samples import Group
from yeto.tasks.workers.function_worker import BadResult


@pytest.mark.parametrize(
    ("settings", "mean", "gradient"),
    [
        ({"name": "cispo", "clip_high": 2}, 1.322361, [-1.4, -3, 0.771429, 1.5, 0.5]),
        ({"name": "dppo"}, 1.961336, [0, -4, 0, 1.5, 0.5]),
        ({"name": "dppo", "divergence": "kl"}, 1.961336, [0, -4, 0, 1.5, 0.5]),
        ({"name": "dppo", "divergence": "kl", "max_divergence": 0.06}, 1.866267, [0, -4, 0.771429, 1.5, 0.5]),
    ],
)
def test_a_loss_and_its_gradient(settings, mean, gradient):
    sampled = torch.tensor([0.5, 0.01, 0.7, 0.4, 0.02]).log()
    now = torch.tensor([0.7, 0.04, 0.54, 0.6, 0.01]).log().requires_grad_()
    ones = torch.ones(5)
    advantages = torch.tensor([1.0, 1, -1, -1, -1])
    inputs = LossInputs(now, now.detach(), sampled, None, ones, advantages, ones, torch.arange(5))
    loss = policy_loss(AlgorithmConfig.model_validate(settings))(inputs).loss
    loss.sum().backward()
    assert loss.mean().item() == pytest.approx(mean, abs=1e-5)
    assert now.grad.tolist() == pytest.approx(gradient, abs=1e-5)


def test_rloo_compares_with_the_mean_of_the_others():
    group = Group(prompt=0, answers=[an_answer([1], reward) for reward in (1, 0, 0, 0.5)])
    [advantages] = advantages_of_step([group], Job(model="m", algorithm={"name": "rloo"}))
    assert advantages == pytest.approx([0.8333, -0.5, -0.5, 0.1667], abs=1e-4)


@pytest.mark.parametrize(
    ("teacher", "gradient"), [([0.7, 0.2, 0.1], [-0.2143, 0.0940, 0.1202]), ([0.5, 0.3, 0.2], [0, 0, 0])]
)
def test_distillation_has_the_gradient_of_the_reverse_kl(teacher, gradient):
    logits = torch.tensor([0.5, 0.3, 0.2]).log().requires_grad_()
    now = logits.log_softmax(0)
    ones = torch.ones(3)
    advantages = teacher_advantages(now, torch.tensor(teacher).log())
    inputs = LossInputs(now, now.detach(), now.detach(), None, ones, advantages, ones, torch.arange(3))
    (now.detach().exp() * policy_loss(AlgorithmConfig(name="distill"))(inputs).loss).sum().backward()
    assert logits.grad.tolist() == pytest.approx(gradient, abs=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "mini_batches", "warns"),
    [
        ({"name": "gspo"}, 1, True),
        ({"name": "gspo"}, 2, False),
        ({"name": "dppo"}, 1, False),
        ({"name": "dppo", "anchor": "proximal"}, 1, True),
        ({"name": "cispo", "anchor": "proximal"}, 1, True),
    ],
)
def test_a_clip_that_can_never_act_says_so(algorithm, mini_batches, warns):
    job = Job(model="m", algorithm=algorithm, trainer={"mini_batches": mini_batches})
    assert any("never acts" in warning for warning in job_warnings(job)) == warns


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda log_probs: log_probs.mean(), "a value for each token"),
        (lambda old_log_probs: -old_log_probs, "no gradient"),
        (lambda logprobs: logprobs, "may take only log_probs"),
        (lambda log_probs: log_probs.log(), "not finite"),
    ],
)
def test_a_faulty_loss_fails_its_trial(function, cause):
    with pytest.raises(BadResult, match=cause):
        try_loss(function, has_reference=False)
