import json
import re

import pytest
import yaml

from tests.support.full_size import GLM, QWEN
from tests.support.runs import a_job
from yeto.config.inventory import load_inventory
from yeto.errors import BadInput
from yeto.exchange.nodes.facts import NodeFacts
from yeto.families import target_patterns
from yeto.hardware.failures import diagnose, signatures
from yeto.hardware.versions import ascend_mismatches
from yeto.plan.commands import trainer_plan
from yeto.plan.placement import plan_islands
from yeto.plan.samplers.engines import routing_notes, sampler_plan
from yeto.serving.process import engine_link
from yeto.serving.sizes import rough_parameters

DENSE = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8}
DENSE |= {"intermediate_size": 27648, "vocab_size": 152064}
MOE = DENSE | {"num_attention_heads": 64, "num_experts": 256, "moe_intermediate_size": 2048}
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
        (DENSE, HOPPER | {"engine": {"reload": "restart"}}, "w8a8", 1, "restart"),
        (DENSE, HOPPER | {"format": "bf16"}, "bf16", 2, "auto"),
        (DENSE, HOPPER | {"format": "fp8"}, "fp8", 1, "auto"),
        (DENSE, ASCEND | {"engine": {"tensor_parallel": 4, "reload": "auto"}}, "w8a8", 4, "auto"),
        (MOE, ASCEND | {"card": "910C", "cards": 16}, "w4a8", 16, "restart"),
        (MOE, ASCEND | {"card": "910C", "cards": 16, "engine": {"reload": "auto"}}, "w4a8", 16, "auto"),
    ],
)
def test_replicas_are_as_narrow_as_the_model_allows(plans, config, node, format, width, reload):
    found, [plan] = plans(config, node)
    assert (found, len(plan.engines), plan.reload) == (format, node["cards"] // width, reload)
    for engine in plan.engines:
        assert [flag(engine, name) for name in ("--tensor-parallel-size", "--host", "--generation-config")] == [
            str(width),
            "127.0.0.1",
            "vllm",
        ]
        assert ("--enable-expert-parallel" in engine.argv) == (config is MOE)
        assert ("--worker-extension-cls" in engine.argv) == (reload == "auto")
        assert (engine.env["VLLM_NO_USAGE_STATS"], engine.env["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert len({engine.first_port // 100 for engine in plan.engines}) == len(plan.engines)


def test_a_model_too_large_for_a_node_spans_two(plans):
    with pytest.raises(BadInput, match="Group more nodes"):
        plans(MOE, ASCEND | {"format": "w8a8"})
    _, workers = plans(MOE, ASCEND | {"format": "w8a8"}, nodes=4)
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
    assert old.reload == "restart"
    assert json.loads(flag(new.engines[0], "--additional-config"))["rl_config"]["enabled"]


def test_users_arguments_and_variables_come_last(plans):
    engine = {"args": ["--max-num-seqs 32", "-cc", '{"a": 1}'], "env": {"HCCL_BUFFSIZE": 1024}}
    [engine, *_] = plans(DENSE, ASCEND | {"engine": engine})[1][0].engines
    assert engine.argv[-6:-2] == ["--max-num-seqs", "32", "-cc", '{"a": 1}']
    assert engine.env["HCCL_BUFFSIZE"] == "1024"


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
        (HOPPER | {"card": "A100", "format": "fp8"}, "needs NVIDIA cards from Ada or Hopper on"),
        (ASCEND | {"format": "fp8"}, "needs NVIDIA cards"),
        (HOPPER | {"engine": {"args": ["-sc", '{"rejection_sample_method": "fly"}']}}, "rejection_sample_method fly"),
        (HOPPER | {"engine": {"args": "-sc.rejection_sample_method=synthetic"}}, "rejection_sample_method synthetic"),
        (ASCEND | {"engine": {"args": "--additional-config {a"}}, "must be followed by a JSON object"),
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


A3 = ASCEND | {"card": "910C", "cards": 16}
V2_RUNNER = {"engine": {"env": {"VLLM_USE_V2_MODEL_RUNNER": 1}}}


def first_engine(planned):
    return planned[1][0].engines[0]


@pytest.mark.parametrize(
    ("config", "node", "version", "job", "message"),
    [
        (DENSE, ASCEND, "0.30.0", {"rollout": {"temperature": 0.7}}, "log-probs ignore rollout.temperature"),
        (DENSE, ASCEND, "0.23.0", {}, "does not load w8a8. Use 0.24"),
        (DENSE, HOPPER, "0.18.0", {}, "does not load w8a8. Use 0.24"),
        (GLM, A3, "0.27.1rc1", {}, "does not know GLM-5.3"),
        (GLM, A3, "0.30.0", {"rollout": {"temperature": 0.7}}, r"Set that to 1, or use 0\.35\.$"),
        (GLM, A3, "0.30.0", {"trainer": {"replay_routing": True}}, "reports none for GLM-5.3, and 0.35 does"),
        (GLM, A3 | V2_RUNNER, "0.30.0", {}, "on its first runner only. Remove VLLM_USE_V2_MODEL_RUNNER"),
        (QWEN, A3, "0.30.0", {"trainer": {"replay_routing": True}}, "only with VLLM_USE_V2_MODEL_RUNNER=1"),
    ],
)
def test_what_a_version_gets_wrong_is_refused(plans, config, node, version, job, message):
    with pytest.raises(BadInput, match=message):
        plans(config, node, job=job, vllm=version, vllm_ascend=version)
    assert plans(config, node, job=job, vllm="0.35.0", vllm_ascend="0.35.0rc1")


def test_int4_experts_must_fit_before_they_are_packed(plans):
    with pytest.raises(BadInput, match="while it loads them"):
        plans(GLM, ASCEND | {"card": "910B4"})
    with pytest.raises(BadInput, match="while it loads them"):
        plans(GLM, ASCEND | {"cards": 4})
    engine = first_engine(plans(GLM, ASCEND))
    assert (flag(engine, "--gpu-memory-utilization"), engine.env["HCCL_BUFFSIZE"]) == ("0.84", "1024")
    assert "HCCL_BUFFSIZE" in diagnose("HCCL_BUFFSIZE is too SMALL, maxBs = 512").remedy


def test_glms_dense_mlps_are_targeted_by_their_fused_name_too():
    for name in ("model.layers.0.mlp.gate_up_proj", "model.layers.5.mlp.shared_experts.gate_up_proj"):
        assert any(re.match(pattern, name) for pattern in target_patterns(GLM, "w8a8"))
        assert not any(re.match(pattern, name) for pattern in target_patterns(GLM, "w4a8"))


@pytest.mark.parametrize("card", ["B200", "GB10"])
def test_blackwell_defaults_to_fp8_and_avoids_the_int8_kernel_that_it_lacks(plans, card):
    assert plans(DENSE, HOPPER | {"card": card})[0] == "fp8"
    assert (
        "Cutlass" in first_engine(plans(DENSE, HOPPER | {"card": card, "format": "w8a8"})).env["VLLM_DISABLED_KERNELS"]
    )
    assert "VLLM_DISABLED_KERNELS" not in first_engine(plans(DENSE, HOPPER)).env


@pytest.mark.parametrize(
    ("config", "version", "arguments", "reload", "has_rl_mode"),
    [
        (QWEN, "0.26.0", "", "auto", False),
        (QWEN, "0.27.1", "", "auto", True),
        (QWEN | {"index_topk": 2048}, "0.27.1", "", "restart", False),
        (GLM, "0.30.0", "", "restart", False),
        (GLM, "0.35.0", "", "auto", True),
        (GLM, "0.35.0", "--enable-eplb", "restart", False),
    ],
)
def test_ascend_changes_weights_in_place_where_its_version_can(plans, config, version, arguments, reload, has_rl_mode):
    _, [plan] = plans(config, A3 | {"engine": {"args": arguments, "reload": "auto"}}, vllm_ascend=version)
    engine = plan.engines[0]
    assert (plan.reload, "rl_config" in engine.argv[-1]) == (reload, has_rl_mode)
    assert ("VLLM_ASCEND_ENABLE_NZ" in engine.env) == (version == "0.26.0")


@pytest.mark.parametrize("arguments", [["--additional-config", '{"a": 1}'], ['--additional_config={"a": 1}']])
def test_rl_mode_joins_the_inventorys_own_additional_config(plans, arguments):
    engine = first_engine(plans(DENSE, ASCEND | {"engine": {"args": arguments}}))
    assert json.loads(engine.argv[-1]) == {"a": 1, "rl_config": {"enabled": True}}


def test_a_replica_across_nodes_changes_in_place_and_has_one_api_server(plans):
    _, workers = plans(MOE, ASCEND | {"format": "w8a8"}, nodes=2)
    assert [(worker.reload, "--api-server-count" in worker.engines[0].argv) for worker in workers] == [
        ("auto", True),
        ("auto", False),
    ]


@pytest.mark.parametrize(("images", "version"), [(False, "0.35.0"), (True, "0.35.0"), (True, "0.30.0")])
def test_images_go_on_after_an_interruption_and_a_job_without_any_loads_no_tower(plans, images, version):
    _, [plan] = plans(QWEN, HOPPER, job={"prompts": {"image_options": {"max_pixels": 9}}}, images=images, vllm=version)
    argv = plan.engines[0].argv
    assert ("--enable-scale-out" in argv) == plan.abilities.continues_images == (images and version == "0.35.0")
    assert ('--mm-processor-kwargs {"max_pixels": 9}' in " ".join(argv)) == images != ("--language-model-only" in argv)


def test_ascend_captures_decode_graphs_only_keeps_its_cache_and_may_speculate(plans):
    engine = first_engine(plans(DENSE, ASCEND | {"engine": {"args": ["--speculative-config", '{"method": "mtp"}']}}))
    assert "FULL_DECODE_ONLY" in flag(engine, "--compilation-config")
    assert engine.env["VLLM_CACHE_ROOT"]
    assert (
        "--compilation-config" not in first_engine(plans(DENSE, ASCEND | {"engine": {"args": "--enforce-eager"}})).argv
    )


@pytest.mark.parametrize(
    ("node", "version", "is_old_runner"),
    [(A3, "0.30.0", True), (A3 | V2_RUNNER, "0.30.0", False), (A3, "0.35.0", False)],
)
def test_ascends_old_runner_gets_one_seed_a_start_and_is_not_asked_for_routes(plans, node, version, is_old_runner):
    _, [plan] = plans(QWEN, node, vllm_ascend=version)
    argv = plan.engines[0].argv
    assert ("{seed}" in argv) == is_old_runner != plan.abilities.takes_seeds
    assert ("--enable-return-routed-experts" in argv) == plan.abilities.reports_routes != is_old_runner


def test_the_plan_says_why_an_islands_routing_is_not_replayed(plans, tmp_path):
    _, [plan] = plans(QWEN, HOPPER | {"engine": {"args": "--no_enable_prefix_caching"}})
    islands = load_inventory(tmp_path / "n.yaml").samplers
    assert routing_notes(islands, a_job(), QWEN) == {"s": "`engine.args` has no-enable-prefix-caching"}
    assert not plan.abilities.reports_routes
    assert routing_notes(islands, a_job(), DENSE) == {}


def test_an_islands_engines_start_on_one_path_in_every_launch(monkeypatch):
    links = set()
    for launch in ("launch-0", "launch-7"):
        monkeypatch.setenv("YETO_RUN_FOLDER", f"/work/runs/first/{launch}")
        links.add(engine_link("npu-0"))
    assert len(links) == 1
    assert engine_link("npu-1") not in links


@pytest.mark.parametrize(
    ("config", "format", "version", "reload"),
    [
        (QWEN, "fp8", "0.33.1", "restart"),
        (QWEN, "fp8", "0.34.0", "auto"),
        (QWEN, "w8a8", "0.30.0", "auto"),
        (DENSE, "fp8", "0.30.0", "auto"),
    ],
)
def test_fp8_experts_restart_where_a_reload_would_free_what_graphs_use(plans, config, format, version, reload):
    _, [plan] = plans(config, HOPPER | {"format": format}, vllm=version)
    assert plan.reload == reload


@pytest.mark.parametrize(("version", "reports"), [("0.29.0", False), ("0.30.0", True), ("0.34.0", True)])
def test_cuda_reports_routes_whatever_its_runner(plans, version, reports):
    _, [plan] = plans(QWEN, HOPPER, vllm=version)
    assert plan.abilities.reports_routes == reports


FP32_HEAD = {"trainer": {"fp32_head": True}}
FP32 = {"head_dtype": "float32"}


@pytest.mark.parametrize(
    ("config", "own", "overrides"),
    [
        (DENSE, [], FP32),
        (QWEN, [], FP32 | {"text_config": FP32}),
        (QWEN, ["--hf_overrides", '{"text_config": {"a": 1}}'], FP32 | {"text_config": FP32 | {"a": 1}}),
        (QWEN, ["--hf-overrides", json.dumps(FP32)], FP32 | {"text_config": FP32}),
    ],
)
def test_the_fp32_head_is_set_on_every_config_that_a_language_model_may_be_built_from(plans, config, own, overrides):
    engine = first_engine(plans(config, HOPPER | {"engine": {"args": own}}, job=FP32_HEAD))
    assert engine.argv[-2] == "--hf-overrides"
    assert json.loads(engine.argv[-1]) == overrides


def test_the_fp32_head_joins_dotted_overrides_and_refuses_another_head(plans):
    engine = first_engine(plans(QWEN, HOPPER | {"engine": {"args": "--hf-overrides.a 1"}}, job=FP32_HEAD))
    assert flag(engine, "--hf-overrides.text_config.head_dtype") == "float32"
    with pytest.raises(BadInput, match="sets a head_dtype"):
        plans(QWEN, HOPPER | {"engine": {"args": "--hf-overrides.head_dtype model"}}, job=FP32_HEAD)


@pytest.mark.parametrize(
    ("config", "node", "nodes", "mode"),
    [
        (DENSE, ASCEND, 1, "AIV"),
        (MOE, A3, 1, "AIV"),
        (MOE, ASCEND | {"format": "w8a8"}, 2, None),
        (DENSE, ASCEND | {"card": "950PR"}, 1, None),
        (DENSE, ASCEND | {"engine": {"env": {"HCCL_OP_EXPANSION_MODE": "HOST"}}}, 1, "HOST"),
        (DENSE, HOPPER, 1, None),
    ],
)
def test_an_ascend_engine_of_one_group_reduces_on_its_vector_cores(plans, config, node, nodes, mode):
    assert first_engine(plans(config, node, nodes)).env.get("HCCL_OP_EXPANSION_MODE") == mode


@pytest.fixture
def environments(tmp_path):
    def of(node, **facts):
        """The trainer's and the sampler's of one node."""
        nodes = [{"ssh": "n.example", "host_memory_gib": 9, **node}]
        (tmp_path / "n.yaml").write_text(yaml.safe_dump({"nodes": nodes}))
        inventory = load_inventory(tmp_path / "n.yaml")
        known = NodeFacts(**facts)
        trainer = trainer_plan(inventory.trainer, inventory.trainer.members[0], known, known, 1)
        [island] = inventory.samplers
        sampler = sampler_plan(island, island.members[0], {inventory.nodes[0].name: known}, "w8a8", a_job(), DENSE)
        return trainer.env, sampler.env | sampler.engines[0].env

    return of


@pytest.mark.parametrize(("node", "name"), [(ASCEND, "PYTORCH_NPU_ALLOC_CONF"), (HOPPER, "PYTORCH_CUDA_ALLOC_CONF")])
def test_on_shared_cards_only_the_trainer_has_expandable_segments(environments, node, name):
    trainer, sampler = environments(node | {"role": "both"})
    assert trainer[name] == "expandable_segments:True"
    assert name not in sampler


def test_an_ascend_trainer_has_the_recipes_variables_but_for_aiv(environments):
    trainer, sampler = environments(ASCEND | {"role": "both"}, preload_with_jemalloc="libjemalloc.so.2")
    assert (trainer["CPU_AFFINITY_CONF"], trainer["MULTI_STREAM_MEMORY_REUSE"]) == ("1", "1")
    assert trainer["LD_PRELOAD"] == sampler["LD_PRELOAD"] == "libjemalloc.so.2"
    assert "HCCL_OP_EXPANSION_MODE" not in trainer


def test_a_trainer_with_part_of_a_node_is_not_bound_to_cores(environments):
    split = [{"role": "trainer", "cards": [0, 1, 2, 3]}, {"role": "sampler", "cards": [4, 5, 6, 7]}]
    trainer, _ = environments(ASCEND | {"split": split})
    assert "CPU_AFFINITY_CONF" not in trainer


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_a_nodes_own_allocator_setting_stands(environments, name):
    in_inventory, _ = environments(HOPPER | {"role": "both", "env": {name: "backend:cudaMallocAsync"}})
    in_image, _ = environments(HOPPER | {"role": "both"}, set_variables=frozenset([name]))
    assert "PYTORCH_CUDA_ALLOC_CONF" not in in_inventory | in_image
