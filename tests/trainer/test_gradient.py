"""The sharded, packed trainer against a plain loop over transformers' own model."""

import functools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import IMAGE, VISION_START, is_known, rewrite
from tests.support.plain_training import plain_step
from tests.support.runs import an_answer
from yeto.config.job import Job
from yeto.exchange.samples import Group

SMALL = {"micro_batch_tokens": 20}
CASES = {
    "plain": ("llama", {}, {}),
    "small-batches": ("llama", {"micro_batch_tokens": 7, "offload": "optimizer"}, {}),
    "long-answers": ("mistral", {}, {}),
    "on-the-grid": ("llama", {"match_grid": True, "activation_checkpointing": True, **SMALL}, {}),
    "sliding-window": ("mistral", {"offload": "full"}, {"name": "dr_grpo"}),
    "experts": ("qwen3_moe", {"activation_checkpointing": True, **SMALL}, {}),
    "fused-experts": ("granitemoe", {}, {}),
    "latent-attention": ("deepseek_v3", {}, {}),
    "glm5-at-a-log-decay-of-minus-5": ("glm5_next", {"activation_checkpointing": True}, {}),
    "images": ("qwen3_vl_moe", {"freeze_vision": False}, {}),
    "last-layer": ("llama", {"train_layers": 1}, {}),
    "entropy-and-kl": ("llama", SMALL, {"entropy_bonus": 0.3, "kl_weight": 0.5}),
    "rejection": ("llama", SMALL, {"rejection": {"token_k1": [0.4, 1.6]}, "normalize_importance": True}),
    "sequence-weights": ("llama", SMALL, {"importance": "sequence", "normalize_importance": True}),
    "two-updates": ("llama", {"mini_batches": 2, **SMALL}, {"name": "dapo", "filter_groups": False}),
    "gspo": ("llama", {"mini_batches": 2, **SMALL}, {"name": "gspo", "clip_low": 0.1, "clip_high": 0.1}),
}
CASES = {name: case for name, case in CASES.items() if is_known(case[0])}
ON_FOUR_RANKS = {
    "more-ranks-than-experts": ("qwen3_moe", {}, {}),
    "hybrid": ("granitemoe", {"shard_ranks": 2}, {}),
    "ulysses": ("llama", {"sequence_parallel": 4, "activation_checkpointing": True}, {}),
    "ulysses-and-hybrid": (
        "qwen3_moe",
        {"sequence_parallel": 2, "shard_ranks": 2, **SMALL},
        {"rejection": {"token_k1": [0.4, 1.6]}},
    ),
}
PIXELS = {
    "pixel_values": torch.randn(16, 1536, generator=torch.Generator().manual_seed(0)),
    "image_grid_thw": torch.tensor([[1, 4, 4]]),
}


def groups_for(case):
    """One group scores alike, and one answer has a tool's tokens in it."""
    chance, longest = random.Random(0), 140 if case in ("long-answers", "glm5-at-a-log-decay-of-minus-5") else 9

    def answer(length, reward):
        made = an_answer(
            chance.choices(range(44), k=length), reward, logprobs=[chance.uniform(-5, -3) for _ in range(length)]
        )
        return made.model_copy(update={"mask": [1, 0, 0, 1]}) if length == 4 else made

    groups = [
        Group(
            prompt=0,
            island="s",
            prompt_tokens=chance.choices(range(44), k=length),
            answers=[answer(each, chance.random() * (length != 2)) for each in (1, longest, 4, longest - 2)],
        )
        for length in (1, 2, 6, 3)
    ]
    seeing = {"prompt_tokens": [5, VISION_START, *[IMAGE] * 4, 6], "images": ["0" * 64]}
    return [groups[0].model_copy(update=seeing), *groups[1:]] if case == "images" else groups


@pytest.fixture(scope="module")
def cases(tiny, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("cases"), {}
    reference = rewrite(
        tiny("llama"), folder / "reference", lambda all: {name: each * 1.25 for name, each in all.items()}
    )
    forgetful = is_known("glm5_next") and rewrite(
        tiny("glm5_next"),
        folder / "forgetful",
        lambda all: {name: each + 50 * ("dt_bias" in name) for name, each in all.items()},
    )
    for name, (family, trainer, algorithm) in (CASES | ON_FOUR_RANKS).items():
        job = {
            "model": str(forgetful if family == "glm5_next" else tiny(family)),
            "data": "d",
            "reward": "r",
            "rollout": {"temperature": 0.7},
        }
        job |= {
            "optimizer": {"weight_decay": 0, "lr": 0.01, "grad_clip": 1e9},
            "algorithm": algorithm,
            "trainer": {"match_grid": False, **trainer},
        }
        made[name] = {
            "job": job,
            "groups": [group.model_dump() for group in groups_for(name)],
            "reference": str(reference),
        }
    made["images"]["images"] = {name: value.tolist() for name, value in PIXELS.items()}
    return made


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    for ranks, names in {1: CASES, 2: CASES, 4: ON_FOUR_RANKS}.items():
        (folder / f"cases-{ranks}.json").write_text(json.dumps({name: cases[name] for name in names}))
        torchrun = [
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
        ]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        worker = Path(__file__).with_name("gradient_worker.py")
        done = subprocess.run([*torchrun, *local, worker, folder], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
    return lambda case, ranks=2: load_file(folder / f"{case}-{ranks}.safetensors")


@pytest.fixture(scope="module")
def plain(cases):
    return functools.cache(
        lambda case: plain_step(
            Job.model_validate(cases[case]["job"]), groups_for(case), cases[case]["reference"], PIXELS
        )
    )


@pytest.mark.parametrize(
    ("case", "ranks"), [*((case, ranks) for case in CASES for ranks in (1, 2)), *((case, 4) for case in ON_FOUR_RANKS)]
)
def test_the_gradient_is_the_plain_one_however_the_batch_is_split(results, plain, case, ranks):
    found, expected = results(case, ranks), plain(case)
    expected = {name: each for name, each in expected.items() if case != "last-layer" or ".layers.1." in name}
    # On the grid, an activation at a rounding boundary may fall either way, and after an update so may a weight.
    tolerance = 0.03 if case in ("on-the-grid", "two-updates", "gspo") else 2e-4
    norm = torch.cat([each.flatten() for each in expected.values()]).norm()
    assert [
        name
        for name, each in expected.items()
        if not (found[name] - each).norm() <= tolerance * each.norm() + 1e-6 * norm
    ] == []
    assert found["norm"].item() == pytest.approx(norm.item(), rel=tolerance)
    assert not [name for name in found if "indexer" in name]


def test_each_case_exercises_what_it_is_named_for(results):
    plain, on_grid = (results(case)["model.layers.0.mlp.up_proj.weight"] for case in ("plain", "on-the-grid"))
    assert (plain - on_grid).norm() > 0.1 * plain.norm()
    assert 0.1 < results("rejection")["rollout_corr/rollout_rs_masked_fraction"] < 0.9
    assert all(0 < results(case)["actor/pg_clipfrac"] < 1 for case in ("two-updates", "gspo"))
    assert results("images")["model.visual.patch_embed.proj.weight"].norm() > 0
    assert "model.layers.0.mlp.up_proj.weight" not in results("last-layer")


def test_metrics_do_not_depend_on_the_split(results):
    one, sliced = results("plain", 1), results("ulysses", 4)
    names = [name for name in one if "/" in name]
    assert len(names) > 10 and [sliced[name].item() for name in names] == pytest.approx(
        [one[name].item() for name in names], abs=1e-4
    )


def test_masters_keep_updates_that_bf16_would_lose_and_skip_a_gradient_that_is_not_finite(results):
    found = results("plain")
    assert found["drift"].item() == pytest.approx(2e-4, rel=0.15) and found["drift after NaN"] == 0
