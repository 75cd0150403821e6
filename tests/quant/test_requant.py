import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import yeto, yeto_json
from tests.support.models import MIXTURES, load_reference, reference_grid, rewrite, tensors_of
from yeto.errors import BadInput, YetoError
from yeto.modeling.devices import Device
from yeto.modeling.quantized.served_model import ServedModel
from yeto.quant import writer
from yeto.quant.api import compare, requant
from yeto.quant.files.checkpoint import INDEX
from yeto.quant.files.tensor_file import read_header

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")


@pytest.mark.parametrize("family", MIXTURES)
def test_each_familys_experts_and_nothing_else(tiny, tmp_path, family, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_ELEMENTS", 100)  # so that every tensor takes several pieces
    requant(tiny(family), tmp_path / "out")
    found, stored = tensors_of(tmp_path / "out"), tensors_of(tiny(family))
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    [group] = QuantizationConfig.model_validate(settings).config_groups.values()
    assert (settings["format"], group.weights.num_bits, group.weights.strategy, group.input_activations.dynamic) == (
        "int-quantized",
        4,
        "channel",
        True,
    )
    for name, fused in load_reference(tiny(family), torch.bfloat16).named_parameters():
        for expert, matrices in enumerate(fused) if ".experts." in name else ():
            parts = name.rpartition(".")[2].removesuffix("_proj").split("_")
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                module = f"{name.rpartition('.')[0]}.{expert}.{part}_proj"
                codes, scale = reference_grid(matrix, 4)
                assert torch.equal(found.pop(f"{module}.weight"), codes)
                assert re.match(group.targets[0][3:], module)
                assert found[f"{module}.weight_scale"].dtype == torch.bfloat16
                assert torch.equal(found.pop(f"{module}.weight_scale"), scale)
    routers = [name for name in found if re.search(r"\.(gate|router\.layer)\.(weight|e_score)", name)]
    assert routers
    assert len(found) == sum(not re.search(r"\.experts\.|put_linear", name) for name in stored)
    for name, tensor in found.items():
        assert tensor.dtype == (torch.float32 if name in routers else stored[name].dtype)
        assert torch.equal(tensor, stored[name].to(tensor.dtype))
        assert not re.match(group.targets[0][3:], name.removesuffix(".weight"))
    assert (tmp_path / "out/chat_template.jinja").exists()


def test_transformers_loads_dense_w8a8_and_dense_w4a8_warns(tiny, tmp_path):
    assert requant(tiny("qwen2"), tmp_path / "w8", scheme="w8a8").quantized == 14
    tokens = torch.arange(20)[None]
    exact, rounded = (
        load_reference(folder, torch.bfloat16)(tokens).logits for folder in (tiny("qwen2"), tmp_path / "w8")
    )
    assert 0 < (exact - rounded).abs().max() < 0.1
    assert "--scheme w8a8" in yeto("quant", "requant", tiny("qwen2"), tmp_path / "w4").stderr


def test_fused_experts_give_the_same_result_either_way_round(tiny, tmp_path):
    def turned(tensors):
        return {name: each.transpose(1, 2) if ".experts." in name else each for name, each in tensors.items()}

    requant(tiny("qwen3_vl_moe"), tmp_path / "plain")
    requant(rewrite(tiny("qwen3_vl_moe"), tmp_path / "turned", turned), tmp_path / "out")
    assert compare(tmp_path / "plain", tmp_path / "out").identical


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_floats_are_rounded_to_bf16_first(source, tmp_path, dtype):
    wider = rewrite(
        source, tmp_path / "wider", lambda all: {name: (each.float() * 1.003).to(dtype) for name, each in all.items()}
    )
    requant(wider, tmp_path / "out")
    found = tensors_of(tmp_path / "out")
    assert torch.equal(found[EXPERT], reference_grid(tensors_of(wider)[EXPERT], 4)[0])
    assert found["lm_head.weight"].dtype == dtype


def test_block_scaled_fp8_is_dequantized(source, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_ELEMENTS", 100)
    stored, exact = tensors_of(source), tensors_of(source)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows, columns = stored[name].shape
        scales = stored[f"{name}_scale_inv"] = torch.rand(-(-rows // 16), -(-columns // 10)) / 100 + 0.001
        spread = scales.repeat_interleave(16, 0).repeat_interleave(10, 1)[:rows, :columns]
        stored[name] = (stored[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        exact[name] = (stored[name].float() * spread).bfloat16()
    requant(
        rewrite(
            source,
            tmp_path / "fp8",
            lambda _: stored,
            quantization_config={"quant_method": "fp8", "weight_block_size": [16, 10]},
        ),
        tmp_path / "a",
    )
    requant(rewrite(source, tmp_path / "bf16", lambda _: exact), tmp_path / "b")
    assert compare(tmp_path / "a", tmp_path / "b").identical


def test_a_template_gives_the_layout_and_what_training_dropped(source, tmp_path):
    dropped = {
        "model.layers.2.mlp.experts.0.up_proj.weight": torch.randn(24, 32).bfloat16(),
        "model.layers.2.enorm.weight": torch.ones(32),
    }
    requant(
        rewrite(source, tmp_path / "base", lambda all: {name: each * 2 for name, each in all.items()} | dropped),
        tmp_path / "w8",
        scheme="w8a8",
    )
    settings = json.loads((tmp_path / "w8/config.json").read_text())["quantization_config"]
    group = settings["config_groups"]["group_0"]
    settings["config_groups"] = {
        "experts": {**group, "targets": group["targets"][:1], "weights": {**group["weights"], "num_bits": 4}},
        "rest": {**group, "targets": ["Linear"]},
    }
    template = rewrite(
        tmp_path / "w8",
        tmp_path / "template",
        lambda all: all | {"model.norm.weight": all["model.norm.weight"].float()},
        quantization_config=settings,
    )

    output = yeto("quant", "requant", source, tmp_path / "out", "--template", template).stdout

    found, stored, theirs = (tensors_of(folder) for folder in (tmp_path / "out", source, template))
    assert {name: (each.dtype, each.shape) for name, each in found.items()} == {
        name: (each.dtype, each.shape) for name, each in theirs.items()
    }
    assert [file.name for file in tmp_path.glob("out/*.safetensors")] == ["model.safetensors"]
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"] == settings
    for name, bits in ((EXPERT, 4), ("model.layers.0.self_attn.q_proj.weight", 8)):
        assert torch.equal(found[name], reference_grid(stored[name], bits)[0])
    assert all(name in output and torch.equal(found[name], theirs[name]) for name in dropped)


@pytest.mark.parametrize("indexes", [(0, 1, 2), (1, 2, 3)])
def test_shares_from_several_machines_make_the_same_folder(source, tmp_path, indexes):
    requant(source, tmp_path / "whole")
    for index in indexes:
        assert requant(
            shutil.copytree(source, tmp_path / f"copy{index}", copy_function=shutil.copy),
            tmp_path / str(index),
            shard=(index, 3),
        ).files_written
        if index == indexes[-1]:
            with pytest.raises(YetoError, match="is missing"):
                requant(source, tmp_path / "out", finalize=True)
        shutil.copytree(tmp_path / str(index), tmp_path / "out", dirs_exist_ok=True)
        assert not (tmp_path / "out/config.json").exists()
        assert not (tmp_path / "out" / INDEX).exists()
    victim = next(tmp_path.glob("out/*.safetensors"))
    whole = victim.read_bytes()
    victim.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert (
        f"{victim.name} is damaged" in yeto("quant", "requant", source, tmp_path / "out", "--finalize", status=1).stderr
    )
    victim.write_bytes(whole)
    yeto("quant", "requant", source, tmp_path / "out", "--finalize")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_an_interrupted_conversion_resumes_and_no_other_takes_its_place(source, tmp_path):
    def interrupt(done, total):
        if done > total * 0.8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        requant(source, tmp_path / "out", progress=interrupt)
    assert not (tmp_path / "out/config.json").exists()
    with pytest.raises(BadInput, match="other options"):
        requant(source, tmp_path / "out", divide="bf16")
    resumed = requant(source, tmp_path / "out")
    requant(source, tmp_path / "whole")
    assert resumed.files_resumed
    assert resumed.files_written
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def _edit_index(source, file):
    index = json.loads((source / INDEX).read_text())
    index["weight_map"][EXPERT] = file or next(
        each for each in index["weight_map"].values() if each != index["weight_map"][EXPERT]
    )
    (source / INDEX).write_text(json.dumps(index))


def _poison(source, name, value):
    tensor = next(each for file in source.glob("*.safetensors") for each in read_header(file) if each.name == name)
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset + 10)
        file.write(value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda source: _poison(source, EXPERT, b"\xc0\x7f"), f"{EXPERT} holds NaN"),
        (lambda source: _poison(source, "model.norm.weight", b"\x80\xff"), "model.norm.weight holds NaN or infinity"),
        (
            lambda source: (file := min(source.glob("*.safetensors"))).write_bytes(file.read_bytes()[:-7]),
            "is truncated",
        ),
        (
            lambda source: min(source.glob("*.safetensors")).write_bytes((1 << 40).to_bytes(8, "little")),
            "over the limit",
        ),
        (lambda source: min(source.glob("*.safetensors")).unlink(), "is missing"),
        (lambda source: _edit_index(source, "../other.safetensors"), "outside the folder"),
        (lambda source: _edit_index(source, None), "disagrees with the files"),
        (lambda source: (source / "config.json").write_text("{"), "config.json:1: is not valid JSON"),
    ],
)
def test_a_bad_source_is_named_and_left_alone(source, tmp_path, damage, message):
    damage(source)
    before = contents(source)
    with pytest.raises(BadInput, match=message):
        requant(source, tmp_path / "out")
    assert contents(source) == before
    assert not list(tmp_path.glob("out/*"))


def test_bad_pairings(source, tiny, tmp_path, monkeypatch):
    done = requant(source, tmp_path / "done").destination
    requant(tiny("qwen2_moe"), tmp_path / "other")
    narrower = rewrite(done, tmp_path / "narrower", lambda all: all | {EXPERT: all[EXPERT][:5]})
    fewer = rewrite(
        source, tmp_path / "fewer", lambda all: {name: each for name, each in all.items() if name != EXPERT}
    )
    for arguments, options, message in [
        ((done, tmp_path / "x"), {}, "already quantized"),
        ((source, done), {}, "is not empty"),
        ((source, source / "inner"), {}, "inside it"),
        ((source, tmp_path / "x"), {"template": tmp_path / "other"}, "another model"),
        ((source, tmp_path / "x"), {"template": narrower}, "another model"),
        ((fewer, tmp_path / "x"), {"template": done}, "the source lacks"),
        ((source, tmp_path / "x"), {"template": source}, "is not compressed-tensors"),
        ((source, tmp_path / "x"), {"shard": (4, 3)}, "no shard 4/3"),
    ]:
        with pytest.raises(BadInput, match=message):
            requant(*arguments, **options)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 0, 1000))
    with pytest.raises(BadInput, match="too little disk"):
        requant(source, tmp_path / "x")
    assert not (tmp_path / "x").exists()


@given(st.integers(0, 400), st.binary(min_size=1, max_size=3))
def test_a_damaged_header_is_read_whole_or_refused(tiny, tmp_path_factory, at, noise):
    whole = min(tiny("llama").glob("*.safetensors")).read_bytes()
    (path := tmp_path_factory.getbasetemp() / "damaged.safetensors").write_bytes(
        whole[:at] + noise + whole[at + len(noise) :]
    )
    try:
        assert all(len(each.read(0, each.elements)) == each.elements for each in read_header(path))
    except BadInput as refusal:
        assert str(path) in str(refusal)


def test_compare_names_each_kind_of_difference(source, tmp_path):
    def change(tensors):
        tensors[EXPERT][0, :2] = torch.tensor([4.0, -1.0])
        tensors["new"] = tensors.pop("model.norm.weight")
        return tensors | {
            "lm_head.weight": tensors["lm_head.weight"].float(),
            "model.embed_tokens.weight": torch.ones(2),
        }

    found = yeto_json("quant", "compare", source, rewrite(source, tmp_path / "other", change), status=1)["differences"]
    kinds = {
        "lm_head.weight": "dtype",
        "model.embed_tokens.weight": "shape",
        EXPERT: "values",
        "model.norm.weight": "missing",
        "new": "extra",
    }
    assert {each["name"]: each["kind"] for each in found} == kinds
    assert (found[2]["values_differing"], found[2]["largest_error"]) == (2, 4 - tensors_of(source)[EXPERT][0, 0].item())
    assert "Identical" in yeto("quant", "compare", source, rewrite(source, tmp_path / "same")).stdout


def test_requant_needs_no_torch(source, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; from yeto.cli.main import main; main()"
    )
    assert "is complete" in subprocess.check_output(
        [sys.executable, "-c", script, "quant", "requant", source, tmp_path / "out"], text=True
    )


def test_compressed_tensors_loads_an_fp8_checkpoint_as_yeto_serves_it(tiny, tmp_path):
    done = yeto_json("quant", "requant", tiny("llama"), tmp_path / "fp8", "--scheme", "fp8")
    tokens = torch.arange(40)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", dtype=torch.float32)(tokens).logits
    served = ServedModel(tmp_path / "fp8", Device(torch.device("cpu"), torch.float32), packed=False).model
    exact = load_reference(tiny("llama"))(tokens).logits
    assert done["scheme"] == "fp8"
    assert tensors_of(tmp_path / "fp8")["model.layers.0.mlp.up_proj.weight"].itemsize == 1
    assert (served(tokens).logits - theirs).norm() < 0.5 * (exact - theirs).norm()
