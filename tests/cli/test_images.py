"""Rows with images, through a tiny model of SmolVLM's kind with SmolVLM's own processor."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.models import load_reference, tensors_of
from tests.support.runs import journal_entries, open_run
from yeto.exchange.entries import Step
from yeto.exchange.samples import Group
from yeto.quant.hub import fetch

pytestmark = pytest.mark.usefixtures("leaves_nothing")
OPTIONS = {"do_image_splitting": False}


@pytest.fixture
def model(tmp_path):
    shutil.copytree(
        fetch("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False),
        folder := tmp_path / "model",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    settings = json.loads((folder / "config.json").read_text())
    small = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.3,
    }
    settings["text_config"] |= small | {"num_key_value_heads": 2, "head_dim": 8}
    settings["vision_config"] |= small
    torch.manual_seed(0)
    made = transformers.AutoModelForImageTextToText.from_config(transformers.Idefics3Config.from_dict(settings))
    made.bfloat16().save_pretrained(folder)
    return folder


def test_sampler_and_trainer_see_the_same_images(tmp_path, model):
    if transformers.__version__.startswith("5.14."):
        pytest.importorskip("torchvision", reason="this transformers reads SmolVLM's images only with torchvision")
    rollout = {"prompts_per_step": 2, "answers_per_prompt": 4, "max_new_tokens": 6}
    write_job(tmp_path, model, steps=1, rollout=rollout, prompts={"image_options": OPTIONS, "shuffle": False})
    (tmp_path / "digit_rules.py").write_text("share_of_digits = len\n")
    for colour in ("black", "white"):
        Image.new("RGB", (90, 60), colour).save(tmp_path / f"{colour}.png")
    rows = [
        {"prompt": "Look: <image> What is it?", "answer": 1, "images": [f"{colour}.png"]}
        for colour in ("black", "white")
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    yeto(
        "rl", "launch", "--node-inventory", write_local_inventory(tmp_path, samplers=[{"format": "bf16"}]), "--run", "r"
    )

    run, [metrics] = open_run(tmp_path / "store", "r"), yeto_json("rl", "metrics")
    assert metrics["rollout_corr/k3_kl"] < 0.002 and len(run.store.objects(f"{run.folder}/images")) == 2
    place = min(journal_entries(run, Step)[0].groups, key=lambda each: each.prompt)
    group, processor = (
        Group.model_validate_json(run.store.get(run.sample_key(place.shard, place.position))),
        transformers.AutoProcessor.from_pretrained(model),
    )
    content = [{"type": "text", "text": "Look: "}, {"type": "image"}, {"type": "text", "text": " What is it?"}]
    text, answer, gaps = (
        processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True),
        group.answers[0],
        [],
    )
    for colour in ("black", "white"):
        inputs = processor(text=text, images=[Image.open(tmp_path / f"{colour}.png")], return_tensors="pt", **OPTIONS)
        assert inputs["input_ids"][0].tolist() == group.prompt_tokens
        logits = load_reference(model)(
            torch.tensor([group.prompt_tokens + answer.tokens]),
            pixel_values=inputs["pixel_values"],
            pixel_attention_mask=inputs["pixel_attention_mask"],
        ).logits
        logprobs = logits[0, len(group.prompt_tokens) - 1 : -1].log_softmax(-1)[
            range(len(answer.tokens)), answer.tokens
        ]
        gaps.append((logprobs - torch.tensor(answer.logprobs)).abs().mean().item())
    assert gaps[0] < 0.05 and gaps[1] > 3 * gaps[0]

    yeto("rl", "export", "r", tmp_path / "quantized", "--format", "w8a8")
    base, trained = tensors_of(model), tensors_of(tmp_path / "quantized")
    assert all(torch.equal(each, trained[name]) for name, each in base.items() if "vision_model" in name)
    assert trained["model.text_model.layers.0.mlp.up_proj.weight"].dtype == torch.int8
