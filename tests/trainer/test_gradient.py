"""The sharded, packed trainer against a plain loop over transformers' own model."""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import load_reference, reference_grid
from tests.support.runs import an_answer
from yeto.exchange.samples import Group

TEMPERATURE = 0.7
CASES = {
    "plain": ("llama", False, 2048),
    "small-batches": ("llama", False, 7),
    "on-the-grid": ("llama", True, 20),
    "sliding-window": ("mistral", False, 2048),
    "experts": ("qwen3_moe", False, 20),
    "fused-experts": ("granitemoe", False, 2048),
    "latent-attention": ("deepseek_v3", False, 2048),
}


def _groups():
    chance = random.Random(0)

    def answer(length):
        return an_answer(
            chance.choices(range(48), k=length),
            chance.random(),
            logprobs=[chance.uniform(-6, -3) for _ in range(length)],
        )

    return [
        Group(prompt=0, prompt_tokens=chance.choices(range(48), k=length), answers=[answer(1), answer(9), answer(4)])
        for length in (1, 6, 3)
    ]


GROUPS = _groups()


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("gradients"), {}
    for name, (family, on_grid, budget) in CASES.items():
        job = {
            "model": str(tiny(family)),
            "data": "d",
            "reward": "r",
            "rollout": {"temperature": TEMPERATURE},
            "optimizer": {"weight_decay": 0},
        }
        job["trainer"] = {"match_grid": on_grid, "micro_batch_tokens": budget}
        cases[name] = {"job": job, "groups": [group.model_dump() for group in GROUPS]}
    (folder / "cases.json").write_text(json.dumps(cases))
    for ranks in (1, 2):
        torchrun = [
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
        ]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run([*torchrun, *local, Path(__file__).with_name("gradient_worker.py"), folder], check=True)
    return folder


def _round_tokens(_, inputs):
    scale = inputs[0].detach().abs().amax(-1, keepdim=True) / 127.5
    return inputs[0] + ((inputs[0] / scale).round().clamp(-128, 127) * scale - inputs[0]).detach()


def plain_gradient(folder, on_grid):
    model = load_reference(folder)
    for name, module in model.named_modules():
        if on_grid and ".mlp." in name and isinstance(module, torch.nn.Linear):
            codes, scale = reference_grid(module.weight.data, 4)
            module.weight.data = codes * scale.float()
            module.register_forward_pre_hook(_round_tokens)
    total = sum(len(answer.tokens) for group in GROUPS for answer in group.answers)
    for group in GROUPS:
        rewards = [answer.reward for answer in group.answers]
        for answer in group.answers:
            advantage = (answer.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            logits = model(torch.tensor([group.prompt_tokens + answer.tokens])).logits[
                0, len(group.prompt_tokens) - 1 : -1
            ]
            logprobs = (logits / TEMPERATURE).log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
            weights = (logprobs.detach() - torch.tensor(answer.logprobs)).exp().clamp(max=2)
            (-(advantage * weights * logprobs).sum() / total).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_plain_one_however_the_batch_is_split(results, tiny, case, ranks):
    family, on_grid, _ = CASES[case]
    found, expected = load_file(results / f"{case}-{ranks}.safetensors"), plain_gradient(tiny(family), on_grid)
    # On the grid, an activation at a rounding boundary may fall either way.
    tolerance = 0.03 if on_grid else 1e-4
    assert [
        name for name, gradient in expected.items() if (found[name] - gradient).norm() > tolerance * gradient.norm()
    ] == []


def test_the_grid_changes_the_gradient_by_more_than_that_tolerance(results):
    plain, on_grid = (
        load_file(results / f"{case}-1.safetensors")["model.layers.0.mlp.up_proj.weight"]
        for case in ("plain", "on-the-grid")
    )
    assert (plain - on_grid).norm() > 0.1 * plain.norm()


def test_masters_keep_updates_that_bf16_would_lose_and_skip_a_gradient_that_is_not_finite(results):
    found = load_file(results / "plain-2.safetensors")
    assert found["drift"].item() == pytest.approx(2e-4, rel=0.15) and found["drift after NaN"] == 0
