"""What `trainer.megatron_options` refuses before a launch, and what reaches Megatron's config."""

import json
from types import SimpleNamespace

import pytest
import torch

from yeto.config.job_file import load_job
from yeto.config.megatron_options import refused_option
from yeto.errors import BadInput
from yeto.model_check.tiny import load_reference
from yeto.trainer.backends.megatron.config import megatron_config
from yeto.trainer.backends.megatron.runtime import Layers


def job_with(folder, **trainer):
    job = {"model": "a/b", "data": "rows.jsonl", "reward": "gsm8k", "trainer": trainer}
    (folder / "job.yaml").write_text(json.dumps(job))
    return load_job(folder / "job.yaml")


def config_with(model, **options):
    ranks = SimpleNamespace(experts=1, device=SimpleNamespace(compute_dtype=torch.bfloat16))
    return megatron_config(model, ranks, Layers("megatron-core", None, groups_experts=False, options=options))


@pytest.fixture(scope="module", params=["qwen3_moe", "deepseek_v3"])
def model(request, tiny):
    return load_reference(tiny(request.param))


def test_options_need_the_megatron_back_end(tmp_path):
    with pytest.raises(BadInput, match=r"job.yaml:1: trainer.megatron_options: .* is not megatron"):
        job_with(tmp_path, megatron_options={"moe_permute_fusion": True})


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("--tensor-model-parallel-size", "Use trainer.pipeline_parallel"),
        ("recompute_granularity", "Use trainer.recomputed_layers"),
        ("moe_expert_capacity_factor", "would route or drop tokens"),
        ("moe_aux_loss_coeff", "would change the loss"),
        ("fp8", "would change the precision"),
        ("gemm_gradient_accumulation_fusion", "would put gradients"),
    ],
)
def test_an_option_that_contradicts_yeto_is_refused(tmp_path, name, advice):
    with pytest.raises(BadInput, match=advice):
        job_with(tmp_path, backend="megatron", megatron_options={name: 2})


def test_the_recipes_options_for_speed_are_taken(tmp_path):
    names = ("use_flash_attn", "use-fused-swiglu", "use_fused_rotary_pos_emb", "moe_permute_fusion", "hccl_op_mode")
    job = job_with(tmp_path, backend="megatron", megatron_options=dict.fromkeys(names, True))
    assert tuple(job.trainer.megatron_options) == names


def test_no_option_can_replace_a_setting_that_yeto_makes(model, monkeypatch):
    config_with(model)
    own = {}
    for kind in ("TransformerConfig", "MLATransformerConfig"):
        monkeypatch.setattr(f"megatron.core.transformer.{kind}.__init__", lambda _, **settings: own.update(settings))
    config_with(model)
    assert "num_moe_experts" in own
    assert [name for name in own if not refused_option({name: 1})] == []


def test_an_option_reaches_megatrons_config(model):
    assert config_with(model, bias_activation_fusion=True).bias_activation_fusion
    assert not config_with(model).bias_activation_fusion


def test_a_misspelt_option_is_refused_with_the_nearest_name(model):
    with pytest.raises(BadInput, match="Did you mean moe_permute_fusion"):
        config_with(model, moe_permute_fuson=True)
