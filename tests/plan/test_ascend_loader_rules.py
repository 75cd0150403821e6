"""A W4A8 release against what vllm-ascend's compressed-tensors loader reads, rule by rule."""

import json
import re

import torch

from tests.support.models import tensors_of
from yeto.plan.tiny_model import write_tiny_job
from yeto.quant.api import requant


def test_a_w4a8_release_meets_the_loaders_rules(tmp_path):
    write_tiny_job(tmp_path, 1)
    requant(tmp_path / "model", tmp_path / "release")
    settings = json.loads((tmp_path / "release/config.json").read_text())["quantization_config"]
    [group], tensors = settings["config_groups"].values(), tensors_of(tmp_path / "release")

    assert (settings["quant_method"], settings["format"], group["format"]) == (
        "compressed-tensors",
        *["int-quantized"] * 2,
    )
    integers = {"type": "int", "symmetric": True}
    assert group["weights"] == {"num_bits": 4, "strategy": "channel", "dynamic": False, **integers}
    assert group["input_activations"] == {"num_bits": 8, "strategy": "token", "dynamic": True, **integers}
    [target] = group["targets"]
    # A whole layer is classified by its first expert's name, which a multimodal wrapper gives a prefix.
    assert all(
        re.match(target.removeprefix("re:"), f"{prefix}model.layers.0.mlp.experts.0.gate_proj")
        for prefix in ("", "language_model.")
    )
    assert not (tmp_path / "release/quant_model_description.json").exists()  # it would select ModelSlim's loader
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        is_quantized = bool(re.match(target.removeprefix("re:"), module))
        assert is_quantized == (".experts." in name)
        assert kind in ("weight", "weight_scale")
        if is_quantized and kind == "weight":
            scale = tensors[f"{name}_scale"]
            assert tensor.dtype == torch.int8
            assert (tensor.min(), tensor.max()) == (-8, 7)
            assert tensor.shape[1] % 8 == 0
            assert (scale.dtype, scale.shape) == (torch.bfloat16, (len(tensor), 1))
        elif not is_quantized:
            assert tensor.dtype == (torch.float32 if module.endswith(".gate") else torch.bfloat16)
