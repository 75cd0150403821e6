"""The command and the environment of a sampler node's worker, and of each of its engines."""

import json
import re
from collections.abc import Mapping
from typing import Any

from yeto.config.job import Format, Job
from yeto.config.nodes import Island, Member
from yeto.errors import BadInput
from yeto.exchange.nodes.assignment import EngineAbilities, EnginePlan, Reload, WorkerPlan
from yeto.families import decoding
from yeto.hardware.tuning import engine_tuning
from yeto.hardware.versions import FIRST_RL_MODE, FIRST_SCALE_OUT
from yeto.plan.commands import NodeFacts, environment, tuned
from yeto.plan.samplers.replicas import HCCL_BUFFER_MB, ReplicaShape, divides_experts, memory_share, replica_shape
from yeto.plan.samplers.vllm_features import VllmFeatures, lacks_cutlass_int8
from yeto.quant.files.checkpoint import text_config
from yeto.serving.client import MODEL_NAME
from yeto.serving.process import EXTENSION, PORTS_PER_REPLICA

_FIRST_PORT = 21000
_INNER_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_SETS_GRAPHS = re.compile(r"--enforce-eager|--compilation-config|(?<!\S)-cc\b")
_ALWAYS = (
    *("--host", "127.0.0.1"),  # its control routes ignore any key
    *("--dtype", "bfloat16", "--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"),
    "--disable-uvicorn-access-log",
)


def context_length(job: Job, config: dict[str, Any]) -> int:
    length = job.rollout.max_prompt_tokens + job.rollout.max_new_tokens
    return min(length, text_config(config).get("max_position_embeddings") or length)


def sampler_plan(
    island: Island,
    member: Member,
    facts: Mapping[str, NodeFacts],
    format: Format,
    job: Job,
    config: dict[str, Any],
    *,
    images: bool = False,
    trains: bool = True,
) -> WorkerPlan:
    node_facts = facts[member.node.name]
    features = VllmFeatures(island, member, node_facts, config)
    abilities = EngineAbilities(
        reports_routes=trains and features.reports_routes(job),
        continues_images=images and not (island.runs_vllm and features.is_before(FIRST_SCALE_OUT)),
        takes_seeds=not features.has_ascends_first_runner,
        maps_files=island.runs_vllm and island.family == "cpu",
        sleeps=island.takes_turns and not (island.runs_vllm and island.family == "cpu"),
    )
    length = context_length(job, config)
    common = ["{release}", "--port", "{port}", "--served-model-name", MODEL_NAME, "--max-model-len", str(length)]
    if images and job.prompts.image_options:  # vLLM refuses them in a request
        common += ["--mm-processor-kwargs", json.dumps(job.prompts.image_options)]
    if abilities.reports_routes:
        common.append("--enable-return-routed-experts")
    if job.trust_remote_code:
        common.append("--trust-remote-code")

    reload: Reload
    if island.runs_vllm:
        features.require_support(job, format, trains=trains)
        shape = replica_shape(island, format, config)
        reload = "restart" if features.why_restarts(format) else "auto"
        argv = [*common, *_vllm_arguments(features, shape, reload)]
        if abilities.sleeps and reload == "auto":
            argv.append("--enable-sleep-mode")
        if abilities.continues_images or (images and job.tools.functions):
            argv.append("--enable-scale-out")
        if not images and "vision_config" in config:  # it would load and profile the vision tower
            argv.append("--language-model-only")
        argv += island.engine.args
        if job.has_fp32_head:
            argv += _merged_flag("--hf-overrides", _fp32_head(config), island.engine.args)
        if reload == "auto" and island.family == "npu" and not features.is_before(FIRST_RL_MODE):
            argv += _merged_flag("--additional-config", {"rl_config.enabled": True}, island.engine.args)
        engines = _vllm_replicas(features, facts, shape, argv, _vllm_variables(features, shape, format, reload))
    else:
        reload = "restart" if island.engine.reload == "restart" else "in-place"
        argv = ["{python}", "-m", "yeto.engine", *common, *(["--decoding", decoding(config)] if config else [])]
        if job.has_fp32_head:
            argv += ["--hf-overrides", json.dumps({"head_dtype": "float32"})]
        engines = _built_in_replicas(island, member, node_facts, job, argv)
    return WorkerPlan(
        island=island.name,
        argv=["{python}", "-m", "yeto.sampler"],
        env=environment(island, member, node_facts),
        engines=engines,
        reload=reload,
        context=length,
        abilities=abilities,
    )


def _built_in_replicas(island: Island, member: Member, facts: NodeFacts, job: Job, argv: list[str]) -> list[EnginePlan]:
    if island.family == "cpu":
        return [EnginePlan(argv=argv, env=_sharing_cores(member, job) | island.engine.env)] * len(member.cards)
    return [
        EnginePlan(
            argv=[*argv, "--family", island.family], env=environment(island, member, facts, (card,)) | island.engine.env
        )
        for card in member.cards
    ]


def _sharing_cores(member: Member, job: Job) -> dict[str, str]:
    """While a trainer computes on the same cores, an engine's idle thread must sleep at once, and not spin."""
    node = member.node
    beside_trainer = node.is_local or len(node.shares) > 1
    overlaps = job.rollout.staleness >= 1 and beside_trainer and not member.takes_turns
    return {"GOMP_SPINCOUNT": "100"} if overlaps and "GOMP_SPINCOUNT" not in node.env else {}


def _vllm_arguments(features: VllmFeatures, shape: ReplicaShape, reload: Reload) -> list[str]:
    island = features.island
    argv = [*_ALWAYS, "--tensor-parallel-size", str(shape.tensor)]
    if shape.data > 1:
        argv += ["--data-parallel-size", str(shape.data)]
    if divides_experts(island, shape, features.config):
        argv.append("--enable-expert-parallel")
    if island.family == "cpu":  # there, a seeded request whose prompt is cut in two kills the engine
        argv.append("--no-enable-chunked-prefill")
    if island.family != "cpu" or island.engine.memory_share:
        argv += ["--gpu-memory-utilization", str(memory_share(island, shape))]
    if island.family == "npu" and not _SETS_GRAPHS.search(features.arguments):
        argv += ["--compilation-config", '{"cudagraph_mode":"FULL_DECODE_ONLY"}']  # piecewise ones use up its streams
    if features.has_ascends_first_runner:
        argv += ["--seed", "{seed}"]
    if reload == "auto":
        argv += ["--worker-extension-cls", EXTENSION]
    return argv


def _fp32_head(config: dict[str, Any]) -> dict[str, Any]:
    """A wrapper builds its language model from an inner config, and vLLM copies nothing down to that."""
    settings = {"head_dtype": "float32"}
    for name in _INNER_CONFIGS:
        if isinstance(config.get(name), dict):
            settings |= {f"{name}.{path}": value for path, value in _fp32_head(config[name]).items()}
    return settings


def _merged_flag(flag: str, settings: dict[str, Any], own_arguments: tuple[str, ...]) -> list[str]:
    """A flag that takes JSON, with `settings` by their dotted paths and whatever the inventory gave it.

    It goes after the inventory's own arguments, since vLLM keeps only the last, or only the dotted forms.
    """
    words = [word for argument in own_arguments for word in _split_flag(argument)]
    own_flags = [word.replace("_", "-") for word in words]
    if any(own.startswith(f"{flag}.") for own in own_flags):
        return [word for path, value in settings.items() for word in (f"{flag}.{path}", str(value).lower())]
    merged: dict[str, Any] = {}
    for own, text in zip(own_flags, words[1:], strict=False):
        if own == flag:
            try:
                merged = {**json.loads(text)}
            except (ValueError, TypeError):
                raise BadInput(f"`engine.args`: {flag} must be followed by a JSON object. Put it in quotes.") from None
    for path, value in settings.items():
        *parents, key = path.split(".")
        section = merged
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    return [flag, json.dumps(merged, separators=(",", ":"))]


def _split_flag(argument: str) -> list[str]:
    return argument.split("=", 1) if argument.startswith("--") else [argument]


def _vllm_variables(features: VllmFeatures, shape: ReplicaShape, format: Format, reload: Reload) -> dict[str, str]:
    island = features.island
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    if reload == "auto":
        variables["VLLM_RELOAD_MODE"] = "layerwise"
    if island.family == "cpu":  # it would take most of the host's memory, and pin its threads
        variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if format == "w8a8" and lacks_cutlass_int8(island):
        variables["VLLM_DISABLED_KERNELS"] = "CutlassInt8ScaledMMLinearKernel"
    if island.family == "npu":
        variables["VLLM_CACHE_ROOT"] = f"{features.facts.cache_root}/vllm"
        if divides_experts(island, shape, features.config):
            variables["HCCL_BUFFSIZE"] = str(HCCL_BUFFER_MB)
        if reload == "auto" and features.is_before(FIRST_RL_MODE):
            variables["VLLM_ASCEND_ENABLE_NZ"] = "0"  # weights in the card's own layout can't be loaded over
    return variables


def _vllm_replicas(
    features: VllmFeatures,
    facts: Mapping[str, NodeFacts],
    shape: ReplicaShape,
    arguments: list[str],
    variables: dict[str, str],
) -> list[EnginePlan]:
    island = features.island
    member = features.member
    engine = island.engine
    node_facts = features.facts
    width = shape.cards // shape.nodes
    program = [engine.executable] if engine.executable else ["{python}", "-m", "vllm.entrypoints.cli.main"]
    position = next(position for position, other in enumerate(island.members) if other is member)
    rank = position % shape.nodes
    if shape.data > 1 and not rank:  # it would start one for each group, and a pause clears only one's caches
        arguments = [*arguments, "--api-server-count", "1"]
    if shape.nodes > 1:
        head = facts[island.members[position - rank].node.name]
        local = shape.data // shape.nodes
        arguments = [*arguments, "--data-parallel-size-local", str(local)]
        arguments += ["--data-parallel-address", head.address, "--data-parallel-rpc-port", "{rpc_port}"]
        if rank:
            arguments += ["--headless", "--data-parallel-start-rank", str(rank * local)]
        variables = variables | {"VLLM_HOST_IP": node_facts.address}
        if island.family == "npu":
            variables["HCCL_IF_IP"] = node_facts.address
    else:
        variables = variables | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    tuning = engine_tuning(island.family, member.node.card or "", is_one_group=shape.data == 1)
    variables |= tuned(tuning, member.node, node_facts)
    variables = {name: value for name, value in variables.items() if name not in member.node.env}
    replicas = []
    for start in range(0, len(member.cards), width):
        cards = member.cards[start : start + width]
        slot = len(member.node.shares) + cards[0]  # no island and no other replica has this one
        replicas.append(
            EnginePlan(
                argv=[*program, "serve", *arguments],
                env=environment(island, member, node_facts, cards, slot) | variables | engine.env,
                first_port=_FIRST_PORT + PORTS_PER_REPLICA * slot,
            )
        )
    return replicas
