"""A tiny model of SmolVLM's kind, with SmolVLM's own processor, and transformers' log-probs beside images."""

import json
import shutil

import pytest
import torch
import transformers

from tests.support.models import load_reference
from yeto.quant.hubs.download import fetch

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = {"do_image_splitting": False}


def save_tiny_vlm(folder):
    if transformers.__version__.startswith("5.14."):
        pytest.importorskip("torchvision", reason="this transformers reads SmolVLM's images only with torchvision")
    shutil.copytree(fetch(SMOL_VLM, weights=False), folder, ignore=shutil.ignore_patterns("*.safetensors"))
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


@torch.no_grad()
def logprob_gaps(folder, images, prompt, answer):
    """At each token that the model drew."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text="<image>" * len(images), images=images, return_tensors="pt", **OPTIONS)
    pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
    logits = load_reference(folder)(torch.tensor([prompt + answer.tokens]), **pixels).logits
    logprobs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
    return (logprobs - torch.tensor(answer.logprobs)).abs()[torch.tensor(answer.mask, dtype=torch.bool)]
