import json

import pytest
import yaml

from tests.support.runs import a_job
from yeto.config.inventory import load_inventory
from yeto.errors import BadInput
from yeto.hardware.failures import diagnose, signatures
from yeto.hardware.versions import ascend_mismatches
from yeto.plan.commands import NodeFacts
from yeto.plan.engines import sampler_plan
from yeto.plan.placement import plan_islands
from yeto.plan.sizes import rough_parameters

DENSE = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8}
DENSE |= {"intermediate_size": 27648, "vocab_size": 152064}
MIXTURE = DENSE | {"num_attention_heads": 64, "num_experts": 256, "moe_intermediate_size": 2048}
ASCEND = {"family": "npu", "card": "910B3", "cards": 8}
HOPPER = {"family": "cuda", "card": "H100", "cards": 8}


@pytest.fixture
def plans(tmp_path):
    def plan(config, node, nodes=1, job=None, images=False, **facts):
        samplers = [{"ssh": f"s{number}.example", "role": "sampler", "island": "s", **node} for number in range(nodes)]
        trainer = {"ssh": "t.example", "role": "trainer", "family": "cpu"}
        (tmp_path / "n.yaml").write_text(
            yaml.safe_dump({"defaults": {"host_memory_gib": 9}, "nodes": [trainer, *samplers]})
        )
        inventory = load_inventory(tmp_path / "n.yaml")
        [island], format = inventory.samplers, plan_islands(inventory, config)[1].format
        known = {each.node.name: NodeFacts(f"10.0.0.{at}", "bond0", **facts) for at, each in enumerate(island.members)}
        job = a_job(**job or {})
        return format, [
            sampler_plan(island, each, known, format, job, config, images=images) for each in island.members
        ]

    return plan


def flag(engine, name):
    return engine.argv[engine.argv.index(name) + 1]


@pytest.mark.parametrize(
    ("config", "node", "format", "width", "reload"),
    [
        (DENSE, HOPPER, "w8a8", 1, "restart"),
        (DENSE, HOPPER | {"format": "bf16"}, "bf16", 2, "in-place"),
        (DENSE, ASCEND | {"engine": {"tensor_parallel": 4, "reload": "auto"}}, "w8a8", 4, "auto"),
        (MIXTURE, ASCEND, "w4a8", 8, "restart"),
    ],
)
def test_replicas_are_as_narrow_as_the_model_allows(plans, config, node, format, width, reload):
    found, [plan] = plans(config, node)
    assert (found, len(plan.engines), plan.reload) == (format, 8 // width, reload)
    for engine in plan.engines:
        assert [flag(engine, name) for name in ("--tensor-parallel-size", "--host", "--generation-config")] == [
            str(width),
            "127.0.0.1",
            "vllm",
        ]
        assert ("--enable-expert-parallel" in engine.argv) == (config is MIXTURE)
        assert ("--worker-extension-cls" in engine.argv) == (reload == "auto")
        assert (engine.env["VLLM_NO_USAGE_STATS"], engine.env["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert len({engine.first_port // 100 for engine in plan.engines}) == len(plan.engines)


@pytest.mark.parametrize(("images", "tools"), [(False, True), (True, False), (True, True)])
def test_only_tools_beside_images_need_a_recent_vllm(plans, images, tools):
    job = {"prompts": {"image_options": {"max_pixels": 9}}, "tools": {"functions": ["a.py:f"] * tools}}
    [engine, *_] = plans(DENSE, HOPPER, job=job, images=images)[1][0].engines
    assert ("--enable-scale-out" in engine.argv) == (images and tools)
    assert ('--mm-processor-kwargs {"max_pixels": 9}' in " ".join(engine.argv)) == images


def test_a_model_too_large_for_a_node_spans_two(plans):
    with pytest.raises(BadInput, match="Group more nodes"):
        plans(MIXTURE, ASCEND | {"format": "w8a8"})
    _, workers = plans(MIXTURE, ASCEND | {"format": "w8a8"}, nodes=4)
    engines = [worker.engines[0] for worker in workers]
    assert [flag(each, "--data-parallel-address") for each in engines] == ["10.0.0.0"] * 2 + ["10.0.0.2"] * 2
    assert ["--headless" in each.argv for each in engines] == [False, True] * 2
    assert [flag(engines[1], f"--data-parallel-{name}") for name in ("size", "size-local", "start-rank")] == [
        "2",
        "1",
        "1",
    ]
    assert engines[1].env["HCCL_IF_IP"] == "10.0.0.1"


def test_ascend_reloads_by_what_its_version_has(plans):
    old, new = (
        plans(DENSE, ASCEND | {"format": "bf16"}, vllm_ascend=version)[1][0] for version in ("0.23.0", "0.35.0rc1")
    )
    assert old.reload == "restart" and json.loads(flag(new.engines[0], "--additional-config"))["rl_config"]["enabled"]


def test_users_arguments_and_variables_come_last(plans):
    engine = {"args": ["--max-num-seqs 32", "-cc", '{"a": 1}'], "env": {"HCCL_BUFFSIZE": 1024}}
    [engine, *_] = plans(DENSE, ASCEND | {"engine": engine})[1][0].engines
    assert engine.argv[-4:] == ["--max-num-seqs", "32", "-cc", '{"a": 1}'] and engine.env["HCCL_BUFFSIZE"] == "1024"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ASCEND | {"format": "w4a8"}, "does not load for a dense model. Use `format: w8a8`"),
        (HOPPER | {"format": "w4a8"}, "does not load for any model. Use `format: w8a8`"),
        (
            HOPPER | {"engine": {"args": "--logprobs_mode=raw_logprobs"}},
            r"n.yaml:\d+: .*--logprobs-mode, which would change",
        ),
        (HOPPER | {"engine": {"args": ["--override-gen.top_p", "0.9"]}}, "--override-generation-config"),
        (HOPPER | {"engine": {"args": "-tp 2"}}, "Use `tensor_parallel`"),
        (HOPPER | {"engine": {"env": {"VLLM_SERVER_DEV_MODE": 0}}}, "is yeto's to set"),
        (HOPPER | {"engine": {"tensor_parallel": 3}}, "may be 1 x 1, 2 x 1"),
        ({"family": "cpu", "engine": {"tensor_parallel": 2}}, "is for vLLM"),
    ],
)
def test_what_an_engine_cannot_do_is_refused(plans, node, message):
    with pytest.raises(BadInput, match=message):
        plans(DENSE, node)


def test_the_rough_count_is_near_the_real_one(shared):
    for name, count in {"Qwen--Qwen3-30B-A3B": 30_532_122_624, "zai-org--GLM-5.3-Flash": 313_890_426_878}.items():
        config = json.loads((shared / f"data/model-configs/{name}/config.json").read_text())
        assert sum(rough_parameters(config)) == pytest.approx(count, rel=0.03)


def test_the_ascend_version_table():
    assert not list(
        ascend_mismatches(
            {"vllm-ascend": "0.23.0", "vllm": "0.23.0+empty", "torch-npu": "2.10.0.post4", "CANN": "9.1.0"}
        )
    )
    found = list(
        ascend_mismatches({"vllm-ascend": "0.35.0rc1", "vllm": "0.30.0", "torch-npu": "2.10.0", "CANN": "8.5.1"})
    )
    assert [(fatal, message.split()[1]) for fatal, message in found] == [
        (True, "vllm"),
        (True, "torch-npu"),
        (False, "CANN"),
    ]
    assert "not in yeto's version table" in next(ascend_mismatches({"vllm-ascend": "0.99.0"}))[1]


def test_a_real_cause_comes_before_a_peers_timeout():
    assert diagnose("Watchdog caught collective operation timeout\nhbm Multi-bit ECC error").kind == "card"
    assert diagnose("all is well") is None
    assert all(diagnose(text) is each for each in signatures() for text in each.text)
