"""`requant` on models that are not named as Llama is, and on bases with four bits to a weight."""

import json
import re

import pytest
import torch

from tests.support.cli import yeto, yeto_json
from tests.support.models import has_adapters, reference_grid, rewrite, tensors_of
from tests.support.odd_models import in_int4, in_mxfp4, save_odd
from yeto.errors import BadInput
from yeto.modeling.arrays import to_torch
from yeto.quant.api import compare, requant
from yeto.quant.files.checkpoint import read_config
from yeto.quant.source import Source

pytestmark = pytest.mark.skipif(not has_adapters(), reason="the lowest transformers lacks some of these models")
INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
INT4["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 8}}}


def quantized_kinds(folder):
    """Each must match a target, and nothing else may."""
    [group] = read_config(folder)["quantization_config"]["config_groups"].values()
    targets = re.compile("|".join(target.removeprefix("re:") for target in group["targets"]))
    tensors = tensors_of(folder)
    modules = {name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dtype == torch.int8}
    assert modules == {name.removesuffix(".weight") for name in tensors if targets.match(name.removesuffix(".weight"))}
    return {re.sub(r"\.\d+\.", ".N.", name.split(".", 3)[3]) for name in modules}


@pytest.mark.parametrize(
    ("case", "scheme", "kinds"),
    [
        ("fused linears", "w4a8", "mlp.gate_up_proj mlp.down_proj"),
        ("fused linears", "w8a8", "mlp.gate_up_proj mlp.down_proj self_attn.qkv_proj self_attn.o_proj"),
        ("ernie", "w4a8", " ".join(f"mlp.experts.N.{part}_proj" for part in ("gate", "up", "down"))),
        ("mixtral", "w4a8", " ".join(f"block_sparse_moe.experts.N.w{number}" for number in "123")),
        ("llama 4", "w4a8", " ".join(f"feed_forward.experts.N.{part}_proj" for part in ("gate", "up", "down"))),
        ("gpt-oss", "w8a8", "mlp.experts.N.w13_weight mlp.experts.N.w2_weight"),
    ],
)
def test_a_scheme_covers_its_linears_under_any_name(tmp_path, case, scheme, kinds):
    done = requant(save_odd(case, tmp_path / "base"), tmp_path / "out", scheme=scheme)
    assert quantized_kinds(tmp_path / "out") == set(kinds.split())
    assert bool(done.coverage.warning) == (case == "gpt-oss")  # vLLM takes its attention only in BF16


def test_gpt_oss_is_written_as_vllm_streams_it(tmp_path):
    fused = tensors_of(save_odd("gpt-oss", tmp_path / "base"))["model.layers.1.mlp.experts.gate_up_proj"]
    requant(tmp_path / "base", tmp_path / "out", scheme="w8a8")
    written = tensors_of(tmp_path / "out")
    codes, scales = reference_grid(fused[3].T, 8)
    assert written["model.layers.1.mlp.experts.3.w13_weight"].equal(codes.T)
    assert written["model.layers.1.mlp.experts.3.w13_weight_scale"].equal(scales.T)


def test_an_unlisted_mixture_is_converted_by_its_tensors(tmp_path):
    base = rewrite(save_odd("mixtral", tmp_path / "mixtral"), tmp_path / "base", model_type="unheard_of")
    requant(base, tmp_path / "out")
    assert quantized_kinds(tmp_path / "out") == {f"block_sparse_moe.experts.N.w{number}" for number in "123"}


def test_requant_says_what_it_left_and_warns_of_a_large_linear(tmp_path):
    base = save_odd("convolution", tmp_path / "base")
    report = yeto_json("quant", "requant", base, tmp_path / "json", "--scheme", "w8a8")
    written = tensors_of(tmp_path / "json")
    left = [tensor for name, tensor in written.items() if tensor.dtype != torch.int8 and not name.endswith("_scale")]
    assert (report["left"], report["left_bytes"]) == (len(left), sum(tensor.nbytes for tensor in left))
    assert report["quantized_bytes"] + report["left_bytes"] == sum(tensor.nbytes for tensor in written.values())

    result = yeto("quant", "requant", base, tmp_path / "text", "--scheme", "w8a8")
    assert f"Quantized {report['quantized']} tensors" in result.stdout
    assert f"Left {len(left)} tensors" in result.stdout
    assert re.search(r"warning: Large linears are left unquantized.*conv\.in_proj", result.stderr)


@pytest.mark.parametrize(
    ("case", "pack", "settings"), [("mixtral", in_int4, INT4), ("gpt-oss", in_mxfp4, {"quant_method": "mxfp4"})]
)
def test_a_base_in_four_bits_reads_as_its_bf16_values(tmp_path, case, pack, settings):
    original = save_odd(case, tmp_path / "original")
    values = {}
    packed = rewrite(original, tmp_path / "packed", lambda tensors: pack(tensors, values), quantization_config=settings)
    plain = rewrite(original, tmp_path / "plain", lambda _: values)

    layout = Source.open(packed).unquantized_layout()
    assert "quantization_config" not in layout.config
    assert {output.name for output in layout.outputs} == values.keys()
    for output in layout.outputs:
        read = to_torch(output.weight.read_elements(3, output.weight.elements))
        assert output.shape == values[output.name].shape
        assert read.equal(values[output.name].flatten()[3:])
    for folder in (packed, plain):
        requant(folder, folder.with_suffix(".out"))
    assert compare(packed.with_suffix(".out"), plain.with_suffix(".out")).identical


def test_int4_with_zero_points_or_without_scales_is_refused(tmp_path):
    original = save_odd("mixtral", tmp_path / "original")
    name = "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    changes = {
        "not symmetric int4": lambda tensors: in_int4(tensors, {}) | {f"{name}_zero_point": torch.zeros(1)},
        "has no .*weight_scale": lambda tensors: {
            k: v for k, v in in_int4(tensors, {}).items() if k != f"{name}_scale"
        },
    }
    for complaint, change in changes.items():
        with pytest.raises(BadInput, match=complaint):
            Source.open(rewrite(original, tmp_path / "packed", change, quantization_config=INT4))


def test_the_index_is_what_json_would_write(tmp_path, tiny):
    requant(tiny("qwen3_moe"), tmp_path)
    text = (tmp_path / "model.safetensors.index.json").read_text()
    assert text == json.dumps(json.loads(text), indent=2) + "\n"


def test_a_plain_conversion_imports_neither_numba_nor_ml_dtypes_and_survives_a_damaged_cache(tmp_path, tiny):
    def convert(name):
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPROFILEIMPORTTIME": "1"}
        imports = yeto("quant", "requant", tiny("qwen3_moe"), tmp_path / name, env=env).stderr
        return set(re.findall(r"(?m)\| +(numba|ml_dtypes|torch)$", imports))

    assert "numba" in convert("first")
    assert not convert("second")
    [cached] = (tmp_path / "cache/yeto/kernels").iterdir()
    cached.write_bytes(cached.read_bytes()[:-100])
    assert "numba" in convert("third")
    assert compare(tmp_path / "first", tmp_path / "second").identical
    assert compare(tmp_path / "first", tmp_path / "third").identical
