"""Quantized bases, against the loaders of the libraries that write them."""

import itertools
import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.support.models import rewrite, tensors_of
from yeto.errors import BadInput
from yeto.modeling.arrays import to_torch
from yeto.quant.api import compare, requant
from yeto.quant.source import Source

NAME = "model.layers.0.mlp.up_proj.weight"
FP8 = torch.float8_e4m3fn


def opened(folder, tensors, settings, **config):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings} | config))
    return Source.open(folder).weights


def values_of(weight):
    """In pieces that begin within a block, as several ranks read them."""
    cuts = [0, 3, 11, weight.rows]
    return torch.cat([to_torch(weight.read(start, stop)) for start, stop in itertools.pairwise(cuts)])


def compressed(scheme, weight):
    """The tensors that compressed-tensors stores, its config, and what it loads them as."""
    settings = scheme.weights
    height, width = weight.shape
    rows, columns = {"tensor": weight.shape, "channel": (1, width), "block": settings.block_structure}.get(
        settings.strategy, (1, settings.group_size)
    )
    padded = torch.nn.functional.pad(weight, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    state = {"weight": weight}
    if settings.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, zero_points = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale=state.get("weight_global_scale")
    )
    if settings.strategy == "tensor":
        scales, zero_points = scales.reshape(1), zero_points.reshape(1)
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zero_points}, scheme)
    config = {"quant_method": "compressed-tensors", "format": format}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    tensors = {NAME.removesuffix("weight") + key: tensor for key, tensor in stored.items()}
    return tensors, config, compressor.decompress(stored, scheme)["weight"]


def scheme_of(name):
    if isinstance(name, str):
        return preset_name_to_scheme(name, ["Linear"])
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**name))


@pytest.mark.parametrize(
    "name",
    [
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP8A16", "MXFP4", "MXFP4A16", "MXFP4XFP8"),
        *("NVFP4", "NVFP4A16", "W4A16", "W4A16_ASYM", "W4A4", "W4A8", "W8A16"),
        {"num_bits": 4, "strategy": "channel", "symmetric": False},
        {"num_bits": 4, "strategy": "tensor"},
        {"num_bits": 8, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 64},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 64]},
    ],
    ids=str,
)
def test_compressed_tensors_forms_read_as_its_own_loader_reads_them(tmp_path, name):
    weight = (torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) / 50 + 0.01).bfloat16()
    tensors, config, loaded = compressed(scheme_of(name), weight)
    weights = opened(tmp_path, tensors | {NAME.replace("weight", "input_scale"): torch.ones(1)}, config)
    assert list(weights) == [NAME]
    assert values_of(weights[NAME]).equal(loaded.bfloat16())


@pytest.mark.parametrize("name", ["W8A8", "W4AFP8", "W3A16", "MXFP6A16"])
def test_other_forms_of_compressed_tensors_are_refused(tmp_path, name):
    tensors, config, _ = compressed(scheme_of(name), torch.randn(128, 128).bfloat16())
    with pytest.raises(BadInput, match="is already quantized"):
        opened(tmp_path, tensors, config)


def exponents(*shape):
    return torch.randint(115, 120, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("block", "scales", "ending"),
    [
        ([16, 32], torch.rand(2, 2), "weight_scale_inv"),
        ([16, 32], torch.rand(2, 2).bfloat16(), "weight_scale_inv"),
        ([1, 32], exponents(32, 2), "weight_scale_inv"),
        ([16, 16], exponents(2, 4).view(torch.float8_e8m0fnu), "scale"),
        ([16, 16], exponents(32, 2), "weight_scale_inv"),
        (None, torch.tensor(0.01), "weight_scale_inv"),
        (None, torch.tensor([0.01]), "qscale_weight"),
        (None, torch.rand(32, 1), "weight_scale"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("kind", [FP8, torch.float8_e5m2, torch.int8], ids=["e4m3", "e5m2", "fp4"])
def test_fp8_and_fp4_read_as_transformers_reads_them(tmp_path, block, scales, ending, kind):
    codes = torch.randint(-128, 128, (32, 32), dtype=kind) if kind == torch.int8 else torch.randn(32, 64).to(kind)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    tensors = {NAME: codes, NAME.replace("weight", ending): scales}
    tensors[NAME.replace("weight", "activation_scale")] = torch.tensor(1.0)
    weights = opened(tmp_path, tensors, None, text_config={"model_type": "llama", "quantization_config": settings})
    assert list(weights) == [NAME]
    assert values_of(weights[NAME]).equal(Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16))


@pytest.mark.parametrize("scales", [exponents(2, 64, 2), torch.rand(2, 4, 4), torch.rand(2, 1, 1)], ids=range(3))
def test_fused_experts_have_their_own_scales(tmp_path, scales):
    codes = torch.randn(2, 64, 64).to(FP8)
    block = "model.layers.0.mlp.experts."
    tensors = {f"{block}gate_up_proj": codes, f"{block}gate_up_proj_scale_inv": scales}
    tensors[f"{block}down_proj"] = torch.randn(2, 64, 32).bfloat16()
    weights = opened(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [16, 16]}, model_type="qwen3_moe")
    loaded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    assert values_of(weights[f"{block}1.up_proj.weight"]).equal(loaded[1, 32:])


def test_an_mxfp8_model_converts_as_the_model_that_transformers_loads(tiny, tmp_path):
    stored = tensors_of(tiny("llama"))
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows, columns = stored[name].shape
        stored[f"{name}_scale_inv"] = exponents(rows, columns // 8)
        stored[name] = (stored[name].float() * 1000).clamp(-448, 448).to(FP8)
    settings = {"quant_method": "fp8", "weight_block_size": [1, 8], "scale_fmt": "ue8m0"}
    base = rewrite(tiny("llama"), tmp_path / "mxfp8", lambda _: stored, quantization_config=settings)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).state_dict()
    plain = rewrite(tiny("llama"), tmp_path / "bf16", lambda tensors: {name: loaded[name] for name in tensors})
    requant(base, tmp_path / "a", scheme="w8a8")
    requant(plain, tmp_path / "b", scheme="w8a8")
    assert compare(tmp_path / "a", tmp_path / "b").identical


@pytest.mark.parametrize(
    ("more", "settings", "cause"),
    [
        ({"_scale_inv": torch.ones(2, 4, dtype=torch.int32)}, {}, "has scales of the type I32"),
        ({"_scale_inv": torch.ones(4, 2)}, {}, "does not cover"),
        ({"_scale_inv": exponents(32, 3)}, {}, "does not cover"),
        ({}, {}, "has no .*weight_scale_inv"),
        ({"_scale_inv": torch.ones(2, 4), "_zero_point": torch.ones(2, 4)}, {}, "has zero points"),
        ({"_scale": torch.ones(2, 4), "_scale_2": torch.ones(1)}, {}, "weight_scale_2 belongs to no weight"),
        ({"_scale": torch.ones(32, 1)}, {"quant_method": "modelopt"}, r"already quantized \(modelopt\)"),
    ],
    ids=range(7),
)
def test_an_unknown_form_is_never_multiplied_in(tmp_path, more, settings, cause):
    tensors = {NAME: torch.randn(32, 64).to(FP8)} | {NAME + ending: tensor for ending, tensor in more.items()}
    with pytest.raises(BadInput, match=cause):
        opened(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [16, 16]} | settings)


def test_rotated_weights_are_refused(tmp_path):
    tensors, config, _ = compressed(scheme_of("W4A16"), torch.randn(128, 128).bfloat16())
    with pytest.raises(BadInput, match="rotated"):
        opened(tmp_path, tensors, config | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}})


def test_a_models_own_scale_is_not_taken_for_a_quantizers(tmp_path):
    own = "model.layers.0.altup.correct_output_scale"
    tensors = {NAME: torch.randn(32, 64).to(FP8), f"{NAME}_scale_inv": torch.ones(1), own: torch.ones(64)}
    tensors["model.layers.0.mlp.experts.down_proj_input_scale"] = torch.ones(4)
    assert set(opened(tmp_path, tensors, {"quant_method": "fp8"})) == {NAME, own}
