import re

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.model_checks import check_in_this_process
from tests.support.models import need_family
from tests.support.runs import a_job
from tools.runs import ROOT
from yeto.config.inventory import load_inventory
from yeto.config.job_file import load_job
from yeto.modeling.structure.parameter_count import count
from yeto.plan import model_check, report
from yeto.plan.trainer import memory
from yeto.plan.trainer.memory import TrainerModel
from yeto.quant.files.checkpoint import read_config

EXAMPLES = {
    "gsm8k-ascend": ("ascend", "Qwen--Qwen3-30B-A3B", 30_532_122_624),
    "geometry3k": ("ascend", "Qwen--Qwen3-VL-30B-A3B-Instruct", 31_070_754_032),
    "glm-5.3-flash": ("ppu-ascend", "zai-org--GLM-5.3-Flash", 313_890_426_878),
    "nvidia-split": ("nvidia-split", "Qwen--Qwen3-30B-A3B", 30_532_122_624),
}


@pytest.fixture(autouse=True)
def count_in_this_process(monkeypatch):
    monkeypatch.setattr(model_check, "read_model_check", check_in_this_process)


@pytest.fixture
def plan(shared, tmp_path):
    def make(example, *overrides):
        inventory, model, _ = EXAMPLES[example]
        need_family(read_config(shared / "data/model-configs" / model)["model_type"])
        job = load_job(
            ROOT / f"examples/{example}/job.yaml", [f"model={shared}/data/model-configs/{model}", *overrides]
        )
        return report.make_plan(load_inventory(ROOT / f"inventories/{inventory}.yaml"), job, tmp_path)

    return make


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_fits_its_inventory(plan, example):
    found = plan(example)
    assert (found["parameters"], found["problems"]) == (EXAMPLES[example][2], [])
    modes = list(found["modes"].values())
    assert found["modes"][found["offload"]] is next(each for each in modes if each["fits"])
    assert modes[0]["device_gib"] > modes[1]["device_gib"] > modes[2]["device_gib"]
    assert modes[0]["host_gib"] < modes[1]["host_gib"] < modes[2]["host_gib"]


def test_a_plan_that_does_not_fit_says_what_would(plan):
    found = plan("nvidia-split", "trainer.offload=none", "algorithm.kl_weight=0.1")
    assert not found["fits"]
    assert f"It would fit on {found['nodes_needed']} such nodes" in found["problems"][0]
    endless = plan("glm-5.3-flash", "rollout.max_new_tokens=200000", "trainer.sequence_parallel=1")
    assert endless["nodes_needed"] is None
    assert "More nodes would not help" in endless["problems"][0]


def test_288_experts_on_256_ranks_are_not_padded_to_512(shared):
    need_family("glm5_next")
    config = read_config(shared / "data/model-configs/zai-org--GLM-5.3-Flash")
    model = TrainerModel(count(config), config, a_job(), ["w4a8"], False)
    assert model.estimate(256, "none").device["weights"] == pytest.approx(
        2 * model.parameter_shapes.parameters / 256, rel=0.02
    )


@pytest.mark.parametrize(
    ("ssh", "has_bf16", "width"), [("local", True, 2), ("local", False, 4), ("far.invalid", True, 4)]
)
def test_a_processor_that_may_lack_bf16_is_planned_in_fp32(tmp_path, tiny, monkeypatch, ssh, has_bf16, width):
    monkeypatch.setattr(memory, "computes_in_bf16", lambda: has_bf16)
    config, island = read_config(tiny("llama")), load_inventory(write_local_inventory(tmp_path, {"ssh": ssh})).trainer
    model = TrainerModel.of(island, count(config), config, a_job(), ["bf16"])
    assert model.estimate(1, "none").host["weights"] == width * 15_520


@pytest.mark.parametrize("has_bf16", [True, False])
@pytest.mark.parametrize("job", ["inventories", "examples/gsm8k", "examples/calculator"])
def test_the_local_jobs_fit_the_local_inventory_on_any_processor(smol, tmp_path, monkeypatch, job, has_bf16):
    monkeypatch.setattr(memory, "computes_in_bf16", lambda: has_bf16)
    found = report.make_plan(
        load_inventory(ROOT / "inventories/local.yaml"), load_job(ROOT / job / "job.yaml"), tmp_path
    )
    assert found["problems"] == []


@pytest.mark.parametrize(
    ("settings", "tokens", "fits"),
    [
        ([], 1024, True),
        (["trainer.micro_batch_tokens=2048"], 2048, True),  # by recomputing layers
        (["trainer.micro_batch_tokens=2048", "trainer.activation_checkpointing=false"], 2048, False),
    ],
)
def test_only_a_default_micro_batch_is_halved_to_fit(smol, tmp_path, monkeypatch, settings, tokens, fits):
    monkeypatch.setattr(memory, "computes_in_bf16", lambda: False)
    job = load_job(ROOT / "inventories/job.yaml", settings)
    found = report.make_plan(load_inventory(ROOT / "inventories/local.yaml"), job, tmp_path)
    assert (found["micro_batch_tokens"], found["fits"]) == (tokens, fits)


def test_plan_and_launch_through_the_command_line(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    where = ["--node-inventory", write_local_inventory(tmp_path)]
    overrides = yeto("rl", "plan", *where, "--verl").stdout.splitlines()
    assert {"actor_rollout_ref.model.lora_rank=0", "actor_rollout_ref.actor.strategy=fsdp2"} <= set(overrides)
    assert not [override for override in overrides if "critic" in override]
    with_critic = yeto("rl", "plan", *where, "--verl", "--set", "algorithm.name=ppo").stdout.splitlines()
    assert {"critic.strategy=fsdp2", "critic.fsdp.offload_policy=False"} <= set(with_critic)
    sft = ["--set", "algorithm.name=sft", "--set", "reward=null", "--set", "rollout=null"]
    assert "this job is sft" in yeto("rl", "plan", *where, "--verl", *sft, status=2).stderr
    assert "The job uses no sampler, so those cards of s0 stay idle." in yeto_json("rl", "plan", *where, *sft)["notes"]
    assert "fewer than the 30 prompts" in yeto("rl", "plan", *where, "--set", "rollout.prompts_per_step=30").stderr
    write_local_inventory(tmp_path, trainer={"host_memory_gib": 0.1})
    assert yeto_json("rl", "plan", *where, status=1).items() >= {"fits": False, "parameters": 15_520}.items()
    assert "the trainer does not fit" in yeto("rl", "launch", *where, status=2).stderr
    assert not (tmp_path / "store").exists()


def test_the_plan_has_one_row_for_samplers_that_are_alike(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    samplers = [{"format": "w8a8"}, {"format": "w4a8"}, {"format": "w8a8"}, {"format": "w8a8"}]
    text = yeto("rl", "plan", "--node-inventory", write_local_inventory(tmp_path, samplers=samplers)).stdout
    rows = text.partition("EACH SAMPLER")[2].partition("\n\n")[0].splitlines()[1:]
    assert [re.split(" {2,}", row)[:2] for row in rows] == [["s0 and 2 more", "w8a8"], ["s1", "w4a8"]]
    assert "each 4-bit code takes a byte" in text
