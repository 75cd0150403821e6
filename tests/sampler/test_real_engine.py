"""A real engine's process, against transformers. It is the built-in one, or the vLLM that `--vllm` names."""

import asyncio
import io
import json
import shutil
import statistics

import pytest
import torch
from PIL import Image

from tests.support.cli import write_local_inventory
from tests.support.fleets import IMAGES, a_bench, a_copy
from tests.support.models import load_reference, rewrite
from tests.support.runs import a_job
from tests.support.vision import OPTIONS, SMOL_VLM, logprob_gaps, save_tiny_vlm
from tools.runs import ROOT
from yeto.config.inventory import load_inventory
from yeto.exchange.nodes.facts import NodeFacts
from yeto.plan.samplers.engines import sampler_plan
from yeto.quant.files.checkpoint import read_config
from yeto.quant.hubs.download import fetch
from yeto.serving.client import EngineError
from yeto.serving.process import CannotStart
from yeto.serving.replica import ProbeMissed
from yeto.tasks.chat.tool_parsers.forms import Call, HermesForm
from yeto.trainer.probe import probe_tokens

VICTIM = "model.layers.1.mlp.down_proj.weight"
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def base(request, tiny):
    return request.getfixturevalue("smol") if request.config.getoption("--vllm") else tiny("llama")


@pytest.fixture
def plan_for(request, tmp_path):
    vllm = request.config.getoption("--vllm")
    node = {"engine": {"executable": vllm, "args": "--enforce-eager"}} if vllm else {}
    [island] = load_inventory(write_local_inventory(tmp_path, samplers=[node])).samplers
    facts = {"s0": NodeFacts(cores=2)}
    return lambda model, job, **more: sampler_plan(
        island, island.members[0], facts, "bf16", job, read_config(model), **more
    ).engines[0]


@torch.no_grad()
def scores(model, tokens):
    return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def release(folder, step, trainers=None):
    tokens = probe_tokens(folder, 512)
    return a_copy(folder, step, tokens, scores(load_reference(trainers or folder), tokens))


def changed(base, folder, change):
    rewrite(base, folder, change)
    shutil.copy(base / "generation_config.json", folder)
    return folder


async def test_answers_follow_each_reload_and_wrong_weights_fail_the_probe(plan_for, base, tmp_path):
    other = changed(base, tmp_path / "other", lambda all: all | {"model.norm.weight": all["model.norm.weight"] * 0.6})
    prompt = "12 + 30 = " * 8  # long enough for the prefix cache
    async with a_bench(plan_for(base, a_job()), rollout={"max_new_tokens": 48}) as bench:
        for step, folder in enumerate((base, other, base)):
            await bench.swap(release(folder, step))
            group, model = await bench.group(prompt, answers=4), load_reference(folder)
            gaps = [
                abs(theirs - ours)
                for each in group.answers
                for theirs, ours in zip(
                    each.logprobs, scores(model, group.prompt_tokens + each.tokens)[-len(each.tokens) :], strict=True
                )
            ]
            print(
                f"release {step}: probe gap {bench.replica_pool.replicas[0].gap:.3f}, "
                f"sampled gap {statistics.fmean(gaps):.3f}"
            )
            assert statistics.fmean(gaps) < 0.08
        assert bench.replica_pool.replicas[0].restarts == 0

        newer, running = release(other, 3), [bench.group(prompt, number=number, answers=8) for number in range(8)]
        before = await bench.replica_pool.replicas[0].client.tokens_processed()
        while await bench.replica_pool.replicas[0].client.tokens_processed() == before:
            await asyncio.sleep(0.005)
        await bench.swap(newer)
        answers = [answer for group in await asyncio.gather(*running) for answer in group.answers]
        assert bench.replica_pool.replicas[0].restarts == 0
        assert len(answers) == 64
        assert any(len(answer.releases) == 2 for answer in answers)

        # A tensor that a reload leaves out keeps its old values, so the trainer's must have moved from those.
        moved = changed(base, tmp_path / "moved", lambda all: all | {VICTIM: all[VICTIM].flip(0)})
        faults = {
            "corrupt": lambda all: all | {VICTIM: all[VICTIM].flip(1)},
            "missing": lambda all: {name: each for name, each in all.items() if name != VICTIM},
            "renamed": lambda all: {name.replace("1.mlp.down_", "1.mlp.under_"): each for name, each in all.items()},
        }
        for name, fault in faults.items():
            broken = release(changed(moved, tmp_path / name, fault), 4, trainers=moved)
            await bench.replica_pool.replicas[0].client.change_weights("reload_weights", weights_path=str(base))
            with pytest.raises(EngineError) as caught:
                await bench.replica_pool.replicas[0]._reload(broken)
            print(f"{name}: {str(caught.value)[:200]}")
        with pytest.raises((ProbeMissed, CannotStart)):
            await bench.swap(broken)


async def test_an_episode_with_images_goes_on_from_its_own_tokens(request, plan_for, tmp_path, monkeypatch):
    model = tmp_path / "model"
    shutil.copytree(fetch(SMOL_VLM), model) if request.config.getoption("--vllm") else save_tiny_vlm(model)
    # Neither model calls a tool by itself. So a third of the tokens end a turn, and each turn is read as a call.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(1, 49000, 3))}))
    monkeypatch.setattr(HermesForm, "parse", lambda *_: [Call("calculate", {"expression": "3+4"})])
    job = {
        "tools": {"functions": f"{ROOT}/examples/calculator/tools.py:calculate", "max_turns": 2},
        "prompts": {"image_options": OPTIONS},
        "rollout": {"max_prompt_tokens": 400, "max_new_tokens": 200},
    }
    images, files = [Image.new("RGB", (90, 60), colour) for colour in ("black", "white")], [io.BytesIO(), io.BytesIO()]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    async with a_bench(plan_for(model, a_job(**job), images=True), context=600, **job) as bench:
        await bench.swap(release(model, 0))
        group = await bench.group("Is <image> darker than <image>?", images=[each.getvalue() for each in files])
        assert not group.dropped
        assert [answer.tool_turns for answer in group.answers] == [2, 2]
        assert '"name": "calculate"' in await bench.replica_pool.replicas[0].client.detokenize(group.prompt_tokens)
    own, swapped = (
        torch.cat([logprob_gaps(model, shown, group.prompt_tokens, answer) for answer in group.answers]).mean()
        for shown in (images, images[::-1])
    )
    print(f"gap {own:.3f}, and {swapped:.3f} with the images swapped")
    assert own < 0.08
    assert swapped > 2 * own


async def test_an_interrupted_answer_to_an_image_goes_on_where_it_stopped(request, plan_for, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(fetch(SMOL_VLM), model) if request.config.getoption("--vllm") else save_tiny_vlm(model)
    job = {"prompts": {"image_options": OPTIONS}, "rollout": {"max_prompt_tokens": 400, "max_new_tokens": 150}}
    image, file = Image.new("RGB", (90, 60), "black"), io.BytesIO()
    image.save(file, "PNG")
    plan = plan_for(model, a_job(**job), images=True)
    async with a_bench(plan, context=600, abilities={"continues_images": True}, **job) as bench:
        await bench.swap(release(model, 0))
        newer, client = release(model, 1), bench.replica_pool.replicas[0].client
        before = await client.tokens_processed()
        running = bench.group("Describe <image> at length.", images=[file.getvalue()])
        while await client.tokens_processed() == before:
            await asyncio.sleep(0.005)
        await bench.swap(newer)
        group = await running
    answer = max(group.answers, key=lambda answer: len(answer.releases))
    assert [step for step, _ in answer.releases] == [0, 1]
    assert logprob_gaps(model, [image], group.prompt_tokens, answer).mean() < 0.08


SHOWS_IMAGES = """
from PIL import Image

class Slides:
    def __init__(self, row):
        self.colours = ["white", "black"]

    def step(self, message):
        if not self.colours:
            return {"done": True}
        picture = {"type": "image", "image": Image.new("RGB", (90, 60), self.colours.pop())}
        return {"messages": [{"role": "user", "content": [picture, {"type": "text", "text": "And this?"}]}]}
"""


async def test_an_environment_shows_images_and_stop_strings_end_its_turns(request, plan_for, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(fetch(SMOL_VLM), model) if request.config.getoption("--vllm") else save_tiny_vlm(model)
    (tmp_path / "slides.py").write_text(SHOWS_IMAGES)
    job = {
        "environment": f"{tmp_path}/slides.py:Slides",
        "reward": None,
        "prompts": {"image_options": OPTIONS},
        "rollout": {"max_prompt_tokens": 400, "max_new_tokens": 100, "max_turn_tokens": 40, "stop": ["e", "a"]},
    }
    async with a_bench(plan_for(model, a_job(**job), images=True), context=500, **job) as bench:
        await bench.swap(release(model, 0))
        group = await bench.group("Tell me a story.")
        assert not group.dropped
        for sequence in group.sequences:
            before, whole = [
                await bench.replica_pool.replicas[0].client.detokenize(sequence.tokens[:end]) for end in (-1, None)
            ]
            assert not set("ea") & set(before)
            assert set("ea") & set(whole) or len(sequence.tokens) == 40
    assert [[len(each.prompt.images) for each in answer.later_sequences] for answer in group.answers] == [[1, 2]] * 2
    last = group.answers[0].later_sequences[-1]
    images = [Image.open(io.BytesIO(IMAGES[digest])) for digest in last.prompt.images]
    assert [image.getpixel((0, 0)) for image in images] == [(0, 0, 0), (255, 255, 255)]
    gaps = [
        logprob_gaps(model, images, each.later_sequences[-1].prompt.tokens, each.later_sequences[-1])
        for each in group.answers
    ]
    assert torch.cat(gaps).mean() < 0.08
