"""The sharded, packed trainer against a plain loop over transformers' own model."""

import functools
import json
import os
import random
import re
import subprocess
import sys
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.agent_groups import agent_groups
from tests.support.models import IMAGE, VISION_START, has_adapters, is_known, load_reference, rewrite
from tests.support.plain_training import plain_step
from tests.support.runs import an_answer
from tools.runs import ROOT
from yeto.config.job import Job
from yeto.exchange.checkpoints import LORA_A, LORA_B
from yeto.exchange.releases.blocks import BlockLayout
from yeto.exchange.routes import Routes
from yeto.exchange.samples import Group, OwnPrompt
from yeto.quant.api import requant
from yeto.quant.source import Source


@dataclass
class Case:
    family: str
    trainer: dict = field(default_factory=dict)
    algorithm: dict = field(default_factory=dict)
    ranks: tuple = (1, 2)
    long: bool = False
    """Answers that pass a sparse attention's budget, a linear one's chunk, and a mask's size."""
    images: bool = False
    bf16: bool = False
    vendor: str = ""
    routes: bool = False
    """Whether the samples bring experts of their own. They are random, so the routers would choose others."""
    episodes: bool = False
    """Whether some answers are several sequences, with prompts of their own."""
    forks: bool = False
    """Whether the episodes are an agent's, whose sequences begin as earlier ones do."""
    more: dict = field(default_factory=dict)
    """Of the job's keys."""
    is_drill: bool = False
    """Whether it is left to `make test-all`."""
    layers: str = ""
    """Whose stand-in Megatron builds its layers from."""
    is_newest: bool = False
    """Whether it runs on the megatron-core that `make megatron` unpacks."""

    @property
    def process(self):
        """Cases that agree in this share their processes."""
        return self.is_drill, self.layers, self.is_newest


SMALL = {"micro_batch_tokens": 20}
AGAIN = {"activation_checkpointing": True}
EXPERTS = {"expert_parallel": 2}
ULYSSES = {"sequence_parallel": 2}
FUSED = {"fused": True}
ENTROPY_AND_KL = {"entropy_bonus": 0.3, "kl_weight": 0.5}
REPLAY = {"replay_routing": True}
REJECTION = {"rejection": {"token_k1": [0.4, 1.6]}}
LORA = {"lora": {"rank": 3, "alpha": 6}}
FAMILIES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3_moe", "granitemoe", "deepseek_v3")
ADAPTED = ("deepseek_v32", "glm_moe_dsa", "qwen3_5_moe_text", "qwen3_vl_moe", "glm5_next")
CASES = {
    "plain": Case("llama"),
    "small-batches": Case("llama", {"micro_batch_tokens": 7, "offload": "optimizer"}),
    "long-answers": Case("llama", AGAIN, long=True),
    "long-answers-in-a-window": Case("mistral", long=True),
    "on-the-grid": Case("llama", {"match_grid": True, **AGAIN, **SMALL}),
    "sliding-window": Case("mistral", {"offload": "full"}, {"name": "dr_grpo"}),
    "experts": Case("qwen3_moe", {**AGAIN, **SMALL}),
    "fused-experts": Case("granitemoe"),
    "latent-attention": Case("deepseek_v3"),
    "last-layer": Case("llama", {"train_layers": 1}),
    "entropy-and-kl": Case("llama", SMALL, ENTROPY_AND_KL),
    "rejection": Case("llama", SMALL, {**REJECTION, "normalize_importance": True}),
    "sequence-weights": Case("llama", SMALL, {"importance": "sequence", "normalize_importance": True}),
    "two-updates": Case("llama", {"mini_batches": 2, **SMALL}, {"name": "dapo", "filter_groups": False}),
    "gspo": Case("llama", {"mini_batches": 2, **SMALL}, {"name": "gspo", "clip_low": 0.1, "clip_high": 0.1}),
    "episodes": Case("llama", SMALL, {"aggregation": "seq-mean-token-mean"}, episodes=True),
    "rloo": Case("llama", SMALL, {"name": "rloo"}, ranks=(2,)),
    "cispo": Case("llama", SMALL, {"name": "cispo"}, ranks=(2,)),
    "dppo": Case("llama", SMALL, {"name": "dppo", "max_divergence": 0.01}, ranks=(2,)),
    "scalerl": Case("llama", SMALL, {"name": "scalerl"}, episodes=True),
    "sft": Case("llama", SMALL, {"name": "sft"}, episodes=True),
    "distill": Case("llama", SMALL, {"name": "distill", "distill_weight": 0.5}, more={"teacher": "t"}),
    "own-grpo": Case("llama", SMALL, {"loss": f"{ROOT}/examples/own-loss/algorithm.py:clipped_loss"}),
    "lora": Case("llama", SMALL, more=LORA),
    "lora-on-experts": Case("qwen2_moe", {**AGAIN, "offload": "full"}, ranks=(1, 4), more=LORA),
    "lora-on-divided-experts": Case("qwen2_moe", {**EXPERTS, "match_grid": True}, ranks=(4,), more=LORA),
    "lora-and-hybrid": Case("granitemoe", {"shard_ranks": 2}, ranks=(4,), more=LORA),
    # Linear and sparse attention, and images.
    "glm5": Case("glm5_next", AGAIN, long=True, images=True),
    "glm5-at-a-log-decay-of-minus-5": Case("forgetful glm5_next", ranks=(1,), long=True),
    "glm-sparse-with-shared-selection": Case("glm_moe_dsa", AGAIN, ranks=(1,), long=True),
    "deepseek-sparse": Case("deepseek_v32", ranks=(1,), long=True),
    "gated-delta-net": Case("qwen3_5_moe_text", ranks=(1,), long=True),
    "images": Case("qwen3_vl_moe", {"freeze_vision": False}, images=True),
    "frozen-tower": Case("qwen3_vl_moe", SMALL, {"kl_weight": 0.5}, images=True),
    # Parallel layouts.
    "more-ranks-than-experts": Case("qwen3_moe", ranks=(4,)),
    "hybrid": Case("granitemoe", {"shard_ranks": 2}, ranks=(4,)),
    "ulysses": Case("llama", {"sequence_parallel": 4, **AGAIN}, ranks=(4,)),
    "ulysses-and-hybrid": Case("qwen3_moe", {**ULYSSES, "shard_ranks": 2, **SMALL}, REJECTION, ranks=(4,)),
    "ulysses-and-images": Case("qwen3_vl_moe", {**ULYSSES, "freeze_vision": False}, ranks=(2,), images=True),
    "ulysses-and-gated-delta-net": Case("qwen3_5_moe_text", {**ULYSSES, **AGAIN}, ranks=(2,), long=True),
    "ulysses-and-sparse": Case("glm_moe_dsa", ULYSSES, ranks=(2,), long=True),
    "expert-parallel": Case("qwen2_moe", {**EXPERTS, **AGAIN}, ranks=(2, 4)),
    "one-expert-a-rank": Case("granitemoe", {"expert_parallel": 4, "micro_batch_tokens": 2}, ranks=(4,)),
    "expert-parallel-and-hybrid": Case("granitemoe", {**EXPERTS, "shard_ranks": 2, "offload": "full"}, ranks=(4,)),
    "expert-parallel-and-kl": Case("deepseek_v3", {**EXPERTS, "offload": "optimizer"}, {"kl_weight": 0.5}, ranks=(4,)),
    "expert-parallel-on-the-grid": Case("qwen2_moe", {**EXPERTS, "match_grid": True, **AGAIN}, ranks=(4,)),
    "all-of-glm": Case("glm5_next", {**EXPERTS, "sequence_parallel": 4, **AGAIN}, ranks=(4,), long=True, images=True),
    "all-of-qwen": Case("transposed qwen3_vl_moe", {**EXPERTS, **ULYSSES, **AGAIN}, ranks=(4,), images=True),
    # Routing replay.
    "routes": Case("qwen2_moe", {**REPLAY, **SMALL}, {"kl_weight": 0.5}, ranks=(1,), routes=True),
    "routes-beside-groups-of-experts": Case("deepseek_v3", {**REPLAY, **AGAIN}, ranks=(2,), routes=True),
    "routes-under-every-layout": Case("glm5_next", {**REPLAY, **EXPERTS, **ULYSSES, **AGAIN}, ranks=(4,), routes=True),
    # Prefix trees.
    "forks": Case("llama", {}, {"name": "distill", "distill_weight": 0.5}, more={"teacher": "t"}, forks=True),
    "forks-in-small-batches": Case("mistral", {"micro_batch_tokens": 150, **AGAIN}, ranks=(2,), long=True, forks=True),
    "forks-and-routes": Case("deepseek_v3", {**REPLAY, **ULYSSES}, ranks=(2,), routes=True, forks=True),
    "forks-and-images": Case("qwen3_vl_moe", {**ULYSSES, "freeze_vision": False}, ranks=(2,), images=True, forks=True),
    "forks-in-glm": Case("glm5_next", {**ULYSSES, **AGAIN}, ranks=(2,), long=True, images=True, forks=True),
    "forks-in-sparse-attention": Case("deepseek_v32", ranks=(1,), long=True, forks=True),
    "forks-on-nvidia": Case("qwen3_5_moe_text", ranks=(1,), vendor="nvidia", forks=True),
    "forks-on-ascend": Case("mistral", AGAIN, ranks=(1,), vendor="ascend", forks=True),
    # The fused step.
    "fused-on-the-grid": Case("llama", {**FUSED, "match_grid": True, "recomputed_layers": 1, **SMALL}, ranks=(2,)),
    "fused-and-offloaded": Case(
        "deep-qwen3_moe", {**FUSED, **SMALL, "offload": "optimizer", "recomputed_layers": 2}, ENTROPY_AND_KL
    ),
    "fused-lora": Case("qwen2_moe", {**FUSED, **EXPERTS, "match_grid": True}, ranks=(2,), more=LORA),
    "fused-glm": Case(
        "glm5_next",
        {**FUSED, **REPLAY, **EXPERTS, **ULYSSES, "recomputed_layers": 1, "offload": "optimizer"},
        ranks=(2,),
        long=True,
        routes=True,
    ),
    **{
        f"fused-{family}": Case(family, {**FUSED, **layout}, ranks=(4,), is_drill=True, long=True, **options)
        for family, layout, options in (
            ("qwen3_vl_moe", {**EXPERTS, **ULYSSES, "freeze_vision": False}, {"images": True}),
            ("qwen3_5_moe_text", {**ULYSSES, "offload": "full"}, {}),
            ("glm_moe_dsa", {**EXPERTS, **AGAIN}, {}),
            ("granitemoe", {"shard_ranks": 2, "train_layers": 1}, {}),
            ("qwen2_moe", {"expert_parallel": 4, "micro_batch_tokens": 2}, {}),
        )
    },
    "bf16-fused-glm": Case("glm5_next", FUSED, ranks=(2,), bf16=True, is_drill=True),
    "bf16-fused-experts": Case("qwen2_moe", FUSED, ranks=(2,), bf16=True, is_drill=True),
    # The vendors' calls.
    "nvidia-window": Case("mistral", AGAIN, ranks=(1,), vendor="nvidia"),
    "nvidia-gated-delta-net": Case("qwen3_5_moe_text", ranks=(1,), vendor="nvidia"),
    "ppu-glm": Case("glm5_next", {**EXPERTS, **ULYSSES, **AGAIN}, ranks=(2,), vendor="ppu"),
    "ppu-latent-attention": Case("deepseek_v3", ranks=(1,), vendor="ppu"),
    "ascend-qwen": Case(
        "qwen3_vl_moe", {**EXPERTS, **ULYSSES, **AGAIN, **FUSED}, ranks=(2,), images=True, vendor="ascend"
    ),
    **{f"bf16-{family}": Case(family, AGAIN, ranks=(2,), bf16=True) for family in (*FAMILIES, *ADAPTED)},
    "bf16-all-of-glm": Case("glm5_next", {**EXPERTS, **ULYSSES, **AGAIN}, ranks=(4,), bf16=True),
}


def megatron(family, trainer, algorithm=None, *, ranks, is_drill=True, **options):
    settings = {"backend": "megatron", **SMALL, **trainer}
    return Case(f"deep-{family}", settings, algorithm or {}, ranks, is_drill=is_drill, **options)


STAGES = {"pipeline_parallel": 2}
DENSE_LAYOUTS = {
    "one-stage": ({}, (2,)),
    "two-stages": (STAGES, (2, 4)),
    "four-stages": ({"pipeline_parallel": 4}, (4,)),
}
EXPERT_LAYOUTS = {
    "experts": (EXPERTS, (2, 4)),
    "one-expert-a-rank": ({"expert_parallel": 4}, (4,)),
    "unequal-stages-and-experts": ({"stage_layers": [3, 1], **EXPERTS, **AGAIN}, (4,)),
}
SOFTWARE = {
    "nvidia": {"layers": "Transformer Engine"},
    "ascend": {"layers": "MindSpeed"},
    "newest": {"is_newest": True},
    "newest-nvidia": {"layers": "Transformer Engine", "is_newest": True},
}
MEGATRON_MIXTURES = ("qwen3_moe", "deepseek_v3", "glm4_moe")
MEGATRON_FAMILIES = ("llama", "qwen2", "qwen3", *MEGATRON_MIXTURES)
MEGATRON_LAYOUTS = tuple(f"megatron-{name}" for name in (*MEGATRON_FAMILIES, "tied-table", "routes"))
MEGATRON = {
    **{
        f"{family}-{name}": megatron(family, layout, ranks=ranks)
        for family in MEGATRON_FAMILIES
        for name, (layout, ranks) in (DENSE_LAYOUTS | (EXPERT_LAYOUTS if family in MEGATRON_MIXTURES else {})).items()
    },
    "tied-table": megatron("llama", {"stage_layers": [1, 3]}, {"kl_weight": 0.5}, ranks=(2,), is_drill=False),
    "routes": megatron(
        "deepseek_v3", {**STAGES, **EXPERTS, **REPLAY, **AGAIN}, ranks=(4,), routes=True, is_drill=False
    ),
    "forks": megatron(
        "qwen3_moe", {**STAGES, **REPLAY, "micro_batch_tokens": 90}, ranks=(2,), routes=True, forks=True, is_drill=False
    ),
    "forks-and-ulysses": megatron(
        "llama", {**ULYSSES, "micro_batch_tokens": 90}, ranks=(2,), forks=True, is_drill=False
    ),
    "on-the-grid": megatron("qwen3_moe", {**STAGES, "match_grid": True, **AGAIN}, ranks=(4,), is_drill=False),
    "dense-on-the-grid": megatron("qwen2", {**STAGES, "match_grid": True}, ranks=(2,)),
    "fused": megatron("qwen3_moe", {**STAGES, **FUSED, "match_grid": True, "recomputed_layers": 1}, ranks=(2,)),
    "one-rank": megatron("glm4_moe", AGAIN, ranks=(1,), long=True),
    "ulysses": megatron("glm4_moe", {**STAGES, **EXPERTS, **ULYSSES, **AGAIN}, REJECTION, ranks=(4,), long=True),
    "offloaded": megatron("qwen3_moe", {**STAGES, "offload": "optimizer"}, {"entropy_bonus": 0.3}, ranks=(4,)),
    "last-layer": megatron("llama", {"pipeline_parallel": 4, "train_layers": 1}, ranks=(4,)),
    "two-updates": megatron(
        "llama", {**STAGES, "mini_batches": 2}, {"name": "dapo", "filter_groups": False}, ranks=(2,)
    ),
    "lora": megatron("deepseek_v3", {**STAGES, **EXPERTS}, ranks=(4,), more=LORA),
    **{
        name: megatron("llama", STAGES, CASES[name].algorithm, ranks=(2,), episodes=True, more=CASES[name].more)
        for name in ("sequence-weights", "rloo", "cispo", "dppo", "scalerl", "sft", "distill", "own-grpo")
    },
    **{
        f"{family}-on-{name}": megatron(family, {**layout, **AGAIN}, ranks=(2,), **software)
        for name, software in SOFTWARE.items()
        for family, layout in (("deepseek_v3", EXPERTS), ("glm4_moe", STAGES), ("qwen3_moe", {"match_grid": True}))
    },
    "dense-on-ascend": megatron("qwen2", STAGES | AGAIN, ranks=(2,), **SOFTWARE["ascend"]),
    "options-on-ascend": megatron(
        "deepseek_v3",
        {**AGAIN, "megatron_options": {"--use-fused-rmsnorm": True, "bias_activation_fusion": False}},
        ranks=(2,),
        **SOFTWARE["ascend"],
    ),
}
CASES |= {f"megatron-{name}": case for name, case in MEGATRON.items()}
for family in MEGATRON_FAMILIES:
    # Experts are replayed, as in a run. In so small a batch, one tie that BF16 breaks differently moves the norm by 3%.
    replay = REPLAY if family in MEGATRON_MIXTURES else {}
    options = {"ranks": (2,), "bf16": True, "routes": bool(replay)}
    CASES[f"megatron-bf16-{family}"] = megatron(family, STAGES | replay, **options)
    CASES[f"bf16-deep-{family}"] = Case(f"deep-{family}", SMALL | replay, is_drill=True, **options)
CASES = {
    name: case
    for name, case in CASES.items()
    if has_adapters()
    or case.family in FAMILIES
    or (is_known(case.family.split()[-1]) and not case.vendor and "sequence_parallel" not in case.trainer)
}
FAMILY = os.environ.get("CARD_FAMILY", "cpu")
if "CARD_FAMILY" in os.environ:  # `make card-report` takes each case that one card can
    CASES = {
        name: replace(case, ranks=(1,))
        for name, case in CASES.items()
        if not case.vendor
        and not (case.layers or case.is_newest)
        and not [key for key in case.trainer if key.endswith(("_parallel", "_ranks", "stage_layers"))]
    }
CASES = {name: case for name, case in CASES.items() if re.search(os.environ.get("ONLY_CASES", ""), name)}


def runs(is_chosen=lambda name: True):
    drill = [pytest.mark.long, pytest.mark.timeout(2400)]  # the first test of a shared process waits for all its cases
    return [
        pytest.param(name, ranks, marks=drill * case.is_drill)
        for name, case in CASES.items()
        for ranks in case.ranks
        if is_chosen(name)
    ]


def pixels(height, width):
    values = torch.randn(height * width, 1536, generator=torch.Generator().manual_seed(width))
    return {"pixel_values": values, "image_grid_thw": torch.tensor([[1, height, width]])}


IMAGES = {"0" * 64: pixels(4, 4), "1" * 64: pixels(4, 6)}


def groups_for(case):
    """One group scores alike, and one answer has a tool's tokens in it."""
    chance = random.Random(0)
    layers = 4 if case.family.startswith("deep-") else 2
    longest = 140 if case.long else 9
    # The padding token's embedding is 0. An indexer gives all keys one score for it, and a tie may fall either way.
    vocabulary = range(1 if case.long else 0, 44)

    if case.forks:
        pictures = {digest: len(inputs["pixel_values"]) // 4 for digest, inputs in IMAGES.items() if case.images}
        return agent_groups(0, scale=4 if case.long else 1, pictures=pictures, layers=layers if case.routes else 0)

    def answer(length, reward):
        logprobs = [chance.uniform(-5, -3) for _ in range(length)]
        made = an_answer(chance.choices(vocabulary, k=length), reward, logprobs=logprobs)
        return made.model_copy(update={"mask": [1, 0, 0, 1]}) if length == 4 else made

    groups = []
    for length in (1, 2, 70 if case.long else 14, 3):
        answers = [answer(tokens, chance.random() * (length != 2)) for tokens in (1, longest, 4, longest - 2)]
        groups.append(Group(prompt=0, island="s", prompt_tokens=chance.choices(vocabulary, k=length), answers=answers))
    for index, (digest, inputs) in zip((0, 3), IMAGES.items() if case.images else (), strict=False):
        prompt = [5, VISION_START, *[IMAGE] * (len(inputs["pixel_values"]) // 4), 6]
        groups[index] = groups[index].model_copy(update={"prompt_tokens": prompt, "images": [digest]})
    if case.episodes:
        own = [OwnPrompt(tokens=chance.choices(vocabulary, k=length)) for length in (6, 11)]
        later = [
            answer(length, 0).model_copy(update={"prompt": prompt})
            for length, prompt in zip((4, 2, 5), (*own, None), strict=True)
        ]
        changes = [{"later_sequences": later}, {"prompt": own[0]}, {"later_sequences": later[1:2]}, {}]
        answers = [answer.model_copy(update=change) for answer, change in zip(groups[2].answers, changes, strict=True)]
        groups[2] = groups[2].model_copy(update={"answers": answers})
    if case.routes and case.bf16:
        return [with_routes(group, layers, interrupted=False) for group in groups]
    return [*(with_routes(group, layers) for group in groups[:-1]), groups[-1]] if case.routes else groups


def with_routes(group, layers, interrupted=True):
    """After an interruption, the last answer's routes stop short."""
    chance = np.random.default_rng(len(group.prompt_tokens))

    def routes(tokens):
        return Routes.of(chance.random((tokens, layers, 4)).argsort(-1)[..., :2])

    lengths = [len(answer.tokens) - 1 for answer in group.answers]
    if interrupted:
        lengths[-1] = 2
    answers = [
        answer.model_copy(update={"routes": routes(length)})
        for answer, length in zip(group.answers, lengths, strict=True)
    ]
    return group.model_copy(update={"prompt_routes": routes(len(group.prompt_tokens)), "answers": answers})


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """A tiny model by its family's name, which a word may precede that says how it is changed."""
    changes = {
        "reference": lambda name, tensor: tensor if "visual" in name else tensor * 1.25,
        "forgetful": lambda name, tensor: tensor + 50 * ("dt_bias" in name),
    }

    @functools.cache
    def model(description):
        *words, family = description.split()
        if not words:
            return tiny(family)
        folder = tmp_path_factory.mktemp(family)
        if words == ["transposed"]:
            return rewrite(tiny(family), folder, transposed_experts)
        change = changes[words[0]]
        return rewrite(tiny(family), folder, lambda tensors: {name: change(name, tensors[name]) for name in tensors})

    return model


def transposed_experts(tensors):
    """Fused as [experts, in, out], as in Qwen3-VL's published checkpoints."""
    return {name: tensor.mT if is_untransposed(name, tensor) else tensor for name, tensor in tensors.items()}


def is_untransposed(name, tensor):
    return (name.endswith("gate_up_proj") and tensor.shape[2] == 32) or (
        name.endswith("down_proj") and tensor.shape[1] == 32
    )


@pytest.fixture(scope="module")
def inputs(models):
    @functools.cache
    def describe(name):
        case = CASES[name]
        job = {
            "model": str(models(case.family)),
            "data": "d",
            "reward": "r",
            "rollout": {"temperature": 0.7},
            "optimizer": {"weight_decay": 0, "lr": 0.01, "grad_clip": 1e9},
            "algorithm": case.algorithm,
            "trainer": {"match_grid": False, "fused": False, **case.trainer},
            **case.more,
        }
        images = IMAGES if case.images else {}
        return {
            "job": job,
            "groups": [group.model_dump() for group in groups_for(case)],
            "reference": (case.algorithm.get("kl_weight") or job.get("teacher"))
            and str(models(f"reference {case.family}")),
            "images": {digest: {key: images[digest][key].tolist() for key in images[digest]} for digest in images},
            "bf16": case.bf16,
            "vendor": case.vendor,
        }

    return describe


@pytest.fixture(scope="module")
def results(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")

    @functools.cache
    def run_all(ranks, process):
        _, layers, is_newest = process
        names = [name for name, case in CASES.items() if ranks in case.ranks and case.process == process]
        (folder / f"cases-{ranks}.json").write_text(json.dumps({name: inputs(name) for name in names}))
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", "tests.trainer.gradient_worker", folder, FAMILY, layers]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        if is_newest:
            assert (ROOT / ".servers/megatron-newest/megatron").is_dir(), "run `make megatron`"
            env["PYTHONPATH"] = str(ROOT / ".servers/megatron-newest")
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)

    def result(name, ranks=2):
        finished = run_all(ranks, CASES[name].process)
        errors = finished.stderr
        assert not (CASES[name].layers and finished.returncode), errors
        own_error = folder / f"{name}-{ranks}.error"
        assert (folder / f"{name}-{ranks}.safetensors").exists(), (
            own_error.read_text() if own_error.exists() else errors
        )
        return load_file(folder / f"{name}-{ranks}.safetensors")

    return result


@pytest.fixture(scope="module")
def plain(inputs):
    @functools.cache
    def gradients(name):
        job = Job.model_validate(inputs(name)["job"])
        return plain_step(job, groups_for(CASES[name]), inputs(name)["reference"], IMAGES)

    return gradients


BF16_GAPS = {"glm5_next": 0.07, "deep-glm4_moe": 0.051, "deep-deepseek_v3": 0.031, "qwen3_vl_moe": 0.031}
BF16_GAPS |= {"deep-qwen3": 0.022, "qwen3_5_moe_text": 0.021, "deepseek_v3": 0.016, "qwen3_moe": 0.016}
BF16_GAPS |= dict.fromkeys(("deep-qwen3_moe", "deepseek_v32", "glm_moe_dsa"), 0.013)
"""Measured against FP32. The other families have 0.009 to 0.012. A token near a tie may go to another expert."""
GRID_GAPS = {"deep-qwen3_moe": 0.007, "qwen2_moe": 0.0045, "deep-qwen2": 0.0015}
"""Measured. In these families' batches, an activation lies on a boundary between two codes."""


def tolerance_of(case):
    """Twice the measured gap."""
    if case.bf16:
        return 2 * BF16_GAPS.get(case.family, 0.011)
    if case.trainer.get("match_grid"):
        return 2 * GRID_GAPS.get(case.family, 0.0005)
    return 1e-3 if "mini_batches" in case.trainer else 1e-5


@pytest.mark.parametrize(("name", "ranks"), runs(lambda name: "lora" in name))
def test_the_gradients_of_loras_factors_are_autograds(results, inputs, name, ranks):
    found = results(name, ranks)
    job = Job.model_validate(inputs(name)["job"])
    factors = {key: found[key].requires_grad_() for key in found if key.endswith((LORA_A, LORA_B))}
    merged = {}
    for key, base in load_reference(job.model).named_parameters():
        if key + LORA_A in factors:
            a = factors[key + LORA_A].view(-1, 3, base.shape[-1])
            b = factors[key + LORA_B].view(len(a), -1, 3)
            merged[key] = base.detach() + 2 * (b @ a).view(base.shape)
    assert any("o_proj" in key for key in merged)
    assert any(weight.dim() == 3 for weight in merged.values()) == (name != "lora")
    stored = {key: weight.detach().bfloat16().float() for key, weight in merged.items()}
    gradients = plain_step(job, groups_for(CASES[name]), weights=stored)
    torch.autograd.backward(list(merged.values()), [gradients[key] for key in merged])
    expected = torch.cat([factor.grad.flatten() for factor in factors.values()])
    actual = torch.cat([found[f"{key} gradient"].flatten() for key in factors])
    tolerance = max(tolerance_of(CASES[name]), 1e-3)  # a merged weight at a boundary of BF16 may round either way
    assert (actual - expected).norm() <= tolerance * expected.norm()
    assert found["norm"].item() == pytest.approx(expected.norm().item(), rel=tolerance)


@pytest.mark.parametrize(("name", "ranks"), runs(lambda name: "lora" not in name))
def test_the_gradient_is_the_plain_one_however_the_batch_is_split(results, plain, name, ranks):
    case = CASES[name]
    found = results(name, ranks)
    expected = plain(name)
    if "train_layers" in case.trainer:
        last = max(key.split(".")[2] for key in expected if ".layers." in key)
        expected = {key: gradient for key, gradient in expected.items() if f".layers.{last}." in key}
    if case.trainer.get("freeze_vision", True):
        expected = {key: gradient for key, gradient in expected.items() if ".visual." not in key}
    tolerance = tolerance_of(case)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    errors = {key: (found[key] - gradient).norm() for key, gradient in expected.items()}
    assert torch.stack(list(errors.values())).norm() / norm <= tolerance
    # A tensor's own bound has a floor, since a gradient that cancels to almost nothing keeps its terms' rounding.
    floor = (0.01 if case.bf16 else 1e-6) * norm
    own_bound = tolerance
    if case.trainer.get("match_grid") and case.family in GRID_GAPS:  # one such activation weighs more in one tensor
        own_bound = min(5 * tolerance, 0.03)
    assert [key for key, error in errors.items() if not error <= own_bound * expected[key].norm() + floor] == []
    assert found["norm"].item() == pytest.approx(norm.item(), rel=tolerance)
    assert not [key for key in found if "indexer" in key]


@pytest.fixture(scope="module")
def converted(models, tmp_path_factory):
    @functools.cache
    def files(family):
        folder = tmp_path_factory.mktemp("converted") / "w4a8"
        requant(models(family), folder)
        layout = BlockLayout(Source.open(models(family)).quantized_layout("w4a8"))
        return b"".join((folder / file.name).read_bytes() for file in layout.record.files)

    return files


@pytest.mark.parametrize(("name", "ranks"), runs())
def test_a_release_has_the_converters_bytes_under_every_layout(results, models, converted, name, ranks):
    found = results(name, ranks)
    assert found["release w4a8"].numpy().tobytes() == converted(CASES[name].family)
    unquantized = found["release bf16"].numpy().tobytes()
    for file in models(CASES[name].family).glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            assert tensor.flatten().view(torch.uint8).numpy().tobytes() in unquantized, key


@pytest.mark.parametrize(
    ("name", "ranks"), runs(lambda name: name.startswith(MEGATRON_LAYOUTS) and "qwen3_moe-on" not in name)
)
def test_megatrons_log_probs_are_transformers(results, models, name, ranks):
    found = results(name, ranks)
    tokens = found["probe tokens"]
    logits = load_reference(models(CASES[name].family))(tokens[None]).logits[0, :-1]
    assert (found["probe"] - logits.log_softmax(-1)[range(len(logits)), tokens[1:]]).abs().max() <= 1e-5


@pytest.mark.long
@pytest.mark.parametrize("family", MEGATRON_FAMILIES)
def test_in_bf16_megatrons_gradient_norm_is_fsdps(results, family):
    norm = results(f"megatron-bf16-{family}")["norm"].item()
    assert norm == pytest.approx(results(f"bf16-deep-{family}")["norm"].item(), rel=0.02)


@pytest.mark.long
def test_metrics_do_not_depend_on_the_stages(results):
    one, four = results("megatron-llama-one-stage", 2), results("megatron-llama-four-stages", 4)
    names = [name for name in one if "/" in name]
    assert "actor/pg_loss" in names
    assert [four[name].item() for name in names] == pytest.approx([one[name].item() for name in names], abs=1e-4)


def test_each_case_exercises_what_it_is_named_for(results):
    plain, on_grid = (results(case)["model.layers.0.mlp.up_proj.weight"] for case in ("plain", "on-the-grid"))
    assert (plain - on_grid).norm() > 0.1 * plain.norm()
    assert 0.1 < results("rejection")["rollout_corr/rollout_rs_masked_fraction"] < 0.9
    assert all(0 < results(case)["actor/pg_clipfrac"] < 1 for case in ("two-updates", "gspo", "cispo", "dppo"))
    assert results("routes", 1)["routing/replayed"].item() == pytest.approx(3 * 15 / (4 * 19))
    assert results("images")["model.visual.patch_embed.proj.weight"].norm() > 0
    assert "model.layers.0.mlp.up_proj.weight" not in results("last-layer")


@pytest.mark.parametrize(("name", "ranks"), runs(lambda name: "forks" in name))
def test_an_agents_sequences_are_trained_as_prefix_trees(results, name, ranks):
    assert results(name, ranks)["forks"] >= 4


def test_metrics_do_not_depend_on_the_split(results):
    one, sliced = results("plain", 1), results("ulysses", 4)
    names = [name for name in one if "/" in name]
    assert len(names) > 10
    assert [sliced[name].item() for name in names] == pytest.approx([one[name].item() for name in names], abs=1e-4)


def test_masters_keep_updates_that_bf16_would_lose_and_skip_a_gradient_that_is_not_finite(results):
    found = results("plain")
    assert found["drift"].item() == pytest.approx(2e-4, rel=0.15)
    assert found["drift after NaN"] == 0
