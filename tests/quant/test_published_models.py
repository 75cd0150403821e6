"""The naming rules against real models' configs and a real index, with no weights."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.support.models import need_family
from yeto.families import text_config
from yeto.modeling.structure.meta_model import build_empty
from yeto.modeling.structure.tensor_map import saved_names
from yeto.quant.awq_groups import SmoothingRules
from yeto.quant.files.checkpoint import Checkpoint, read_config
from yeto.quant.files.tensor_file import StoredTensor
from yeto.quant.files.weights import Weight
from yeto.quant.source import Source


def source_of(config, shapes):
    weights = {
        name: Weight(name, shape, "BF16", StoredTensor(name, "BF16", shape, Path("x.safetensors"), 0))
        for name, shape in shapes.items()
    }
    return Source(Checkpoint(Path("absent"), config, {}), weights, config)


def quantized(source):
    return [output.name for output in source.quantized_layout("w4a8").outputs if output.holds == "codes"]


@pytest.mark.parametrize(
    ("model", "layers", "experts"),
    [
        ("Qwen--Qwen3-30B-A3B", 48, 128),
        ("Qwen--Qwen3-VL-30B-A3B-Instruct", 48, 128),
        ("deepseek-ai--DeepSeek-V3", 58, 256),
        ("zai-org--GLM-5.2", 75, 256),
        ("zai-org--GLM-5.3-Flash", 42, 288),
    ],
)
def test_every_routed_expert_is_quantized_and_every_norm_can_be_folded(shared, model, layers, experts):
    config = read_config(shared / "data/model-configs" / model)
    need_family(config["model_type"])
    empty = build_empty(config, torch.bfloat16, packed=False)
    tensors = empty.state_dict()
    shapes = {
        each: (*tensor.shape[-2:],) for name, tensor in tensors.items() for each in saved_names(empty, name, tensor)
    }
    source = source_of(config, shapes)

    assert len(quantized(source)) == layers * experts * 3
    rules = SmoothingRules(config, source.weights)
    for layer in rules.layers:
        assert len(rules.at(layer + "input_layernorm").readers) >= 2
    shared_experts = text_config(config).get("n_shared_experts", 0)
    last = max(rules.layers, key=lambda layer: int(layer.split(".")[-2]))
    assert len(rules.at(last + "post_attention_layernorm").readers) == 2 * (experts + shared_experts) + 1


def test_a_real_index(shared):
    folder = shared / "data/model-configs/Qwen3.5-18B-REAP-A3B-Coding"
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    found = quantized(source_of(read_config(folder), dict.fromkeys(names, (8, 8))))
    assert set(found) == {name for name in names if re.search(r"\.experts\.\d", name)}
    assert len(found) == 15_360
