import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import save_file

from tests.support.cli import yeto, yeto_json
from tests.support.models import MIXTURES, load_reference, reference_grid, rewrite, tensors_of
from tools.runs import ROOT
from yeto.errors import BadInput
from yeto.modeling.structure.meta_model import allocate, build_empty
from yeto.modeling.structure.tensor_map import bind
from yeto.quant.api import requant
from yeto.quant.source import Source

LAYER = "model.layers.1."


def write_awq(folder, factors, smooth="re:.*", balance=()):
    (folder / "awq-scales").mkdir(parents=True)
    save_file(factors, folder / "awq-scales/any.safetensors")
    mappings = [{"smooth_layer": smooth, "balance_layers": list(balance)}]
    (folder / "recipe.yaml").write_text(
        yaml.safe_dump({"default_stage": {"default_modifiers": {"AWQModifier": {"mappings": mappings}}}})
    )
    return folder


def random_factors(count):
    return np.random.default_rng(count).uniform(0.25, 4, count).astype(np.float32)


@pytest.mark.parametrize("family", [*MIXTURES, "mistral", "qwen2"])
def test_smoothing_alone_preserves_the_logits(tiny, tmp_path, family):
    exact = rewrite(tiny(family), tmp_path / "fp32", lambda all: {name: each.float() for name, each in all.items()})
    kinds = ["input_layernorm", "post_attention_layernorm", "_a_layernorm"]
    kinds += ([] if family == "glm5_next" else ["up_proj"]) + (["v_proj"] if family == "mistral" else [])
    weights = Source.open(exact).weights
    modules = [name.removesuffix(".weight") for name in weights if name.removesuffix(".weight").endswith(tuple(kinds))]
    smoothed = Source.open(
        exact,
        write_awq(tmp_path / "awq", {name: random_factors(weights[f"{name}.weight"].shape[0]) for name in modules}),
    )
    model = build_empty(smoothed.config, torch.float32, packed=False)
    allocate(model, torch.device("cpu"))
    for name, binding in bind(model, smoothed.weights).items():
        binding.read_into(model.state_dict()[name])
    reference, tokens = load_reference(exact), torch.arange(3, 30)[None]

    with torch.no_grad():
        torch.testing.assert_close(
            model(tokens, use_cache=False).logits, reference(tokens, use_cache=False).logits, atol=1e-4, rtol=1e-4
        )
    moved = [name for name, each in reference.state_dict().items() if not torch.equal(each, model.state_dict()[name])]
    assert len(moved) >= 10


def test_readers_that_the_recipe_leaves_out_are_folded_too(tiny, tmp_path):
    factors = random_factors(32)
    awq = write_awq(
        tmp_path / "awq", {LAYER + "post_attention_layernorm": factors}, balance=[r"re:.*experts\.\d+\.gate_proj$"]
    )
    requant(tiny("deepseek_v3"), tmp_path / "out", awq=awq)
    found, stored, factors = (
        tensors_of(tmp_path / "out"),
        tensors_of(tiny("deepseek_v3")),
        torch.tensor(factors).double(),
    )
    router, common, expert, norm = (
        LAYER + name + ".weight"
        for name in ("mlp.gate", "mlp.shared_experts.up_proj", "mlp.experts.3.up_proj", "post_attention_layernorm")
    )
    assert torch.equal(found[router], (stored[router] * factors).float())
    assert torch.equal(found[common], (stored[common] * factors).bfloat16())
    assert torch.equal(found[expert], reference_grid(stored[expert] * factors, 4)[0])
    assert torch.equal(found[norm], (stored[norm] / factors).bfloat16())


@pytest.mark.parametrize(
    ("family", "module", "factors", "options", "message"),
    [
        (
            "glm5_next",
            "model.language_model.layers.1.mlp.experts.0.up_proj",
            random_factors(24),
            {},
            "clamps the up projection",
        ),
        ("llama", LAYER + "self_attn.v_proj", random_factors(16), {}, "channel for channel"),
        ("llama", LAYER + "mlp.gate_proj", random_factors(40), {}, "would change the model's function"),
        (
            "llama",
            LAYER + "input_layernorm",
            random_factors(32),
            {"balance": ["re:.*up_proj"]},
            "does not read its output",
        ),
        ("llama", LAYER + "input_layernorm", random_factors(31), {}, "31 factors for 32"),
        ("llama", LAYER + "input_layernorm", -random_factors(32), {}, "finite and positive"),
        ("llama", LAYER + "input_layernorm", random_factors(32), {"smooth": "re:other"}, "no mapping smooths"),
        ("llama", LAYER + "input_layernorm", random_factors(32), {"smooth": "re:("}, "valid `re:` pattern"),
    ],
)
def test_a_bad_mapping_is_refused(tiny, tmp_path, family, module, factors, options, message):
    with pytest.raises(BadInput, match=message):
        requant(tiny(family), tmp_path / "out", awq=write_awq(tmp_path / "awq", {module: factors}, **options))


def test_factors_are_never_folded_twice(tiny, tmp_path):
    awq = write_awq(tmp_path / "awq", {LAYER + "input_layernorm": random_factors(32)})
    with pytest.raises(BadInput, match="already"):
        requant(
            rewrite(tiny("llama"), tmp_path / "folded", **Source.open(tiny("llama"), awq).config),
            tmp_path / "out",
            awq=awq,
        )


def test_calibration_lowers_the_kl_of_a_model_with_outlying_channels(tiny, tmp_path):
    def with_outliers(tensors):
        for name in [name for name in tensors if "post_attention_layernorm" in name]:
            tensors[name][:2] *= 12
        return tensors

    source, text = (
        rewrite(tiny("qwen3_moe"), tmp_path / "source", with_outliers),
        ["--text", ROOT / "inventories/sums.jsonl"],
    )
    yeto("quant", "calibrate", source, tmp_path / "awq", *text)
    requant(source, tmp_path / "plain")
    requant(source, tmp_path / "smoothed", awq=tmp_path / "awq")
    plain, smoothed = (yeto_json("quant", "eval", source, tmp_path / name, *text) for name in ("plain", "smoothed"))
    assert 0 < smoothed["kl"] < plain["kl"] * 0.9
