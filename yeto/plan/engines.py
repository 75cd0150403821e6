"""The command and the environment of a sampler node's worker, and of each of its engines."""

import json
from collections.abc import Mapping
from typing import Any

from yeto.config.job import Format, Job
from yeto.config.nodes import Island, Member
from yeto.exchange.assignment import EnginePlan, Reload, WorkerPlan
from yeto.families import has_experts
from yeto.hardware.versions import FIRST_NPU_RELOAD, FIRST_RL_MODE, series
from yeto.plan.commands import NodeFacts, environment
from yeto.plan.replicas import ReplicaShape, memory_share, replica_shape
from yeto.quant.checkpoint import text_config
from yeto.sampler.client import MODEL_NAME
from yeto.sampler.process import EXTENSION, PORTS_PER_REPLICA

_FIRST_PORT = 21000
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
) -> WorkerPlan:
    node_facts = facts[member.node.name]
    length = context_length(job, config)
    common = ["{release}", "--port", "{port}", "--served-model-name", MODEL_NAME, "--max-model-len", str(length)]
    if images and job.prompts.image_options:  # vLLM refuses them in a request
        common += ["--mm-processor-kwargs", json.dumps(job.prompts.image_options)]
    if island.runs_vllm:
        shape = replica_shape(island, format, config)
        reload = _reload(island, shape, format, node_facts)
        argv = [*common, *_vllm_arguments(island, shape, reload, config)]
        if images and job.tools.functions:
            argv.append("--enable-scale-out")
        engines = _vllm_replicas(island, member, facts, shape, argv, reload != "restart")
    else:
        reload = island.engine.reload or "in-place"
        variables = _sharing_cores(member, job) | island.engine.env
        engines = [EnginePlan(argv=["{python}", "-m", "yeto.engine", *common], env=variables)] * len(member.cards)
    return WorkerPlan(
        island=island.name,
        argv=["{python}", "-m", "yeto.sampler"],
        env=environment(island, member, node_facts),
        engines=engines,
        reload=reload,
        context=length,
    )


def _sharing_cores(member: Member, job: Job) -> dict[str, str]:
    """While a trainer computes on the same cores, an engine's idle thread must sleep at once, and not spin."""
    node = member.node
    beside_trainer = node.is_local or len(node.shares) > 1
    overlaps = job.rollout.staleness >= 1 and beside_trainer
    return {"GOMP_SPINCOUNT": "100"} if overlaps and "GOMP_SPINCOUNT" not in node.env else {}


def _reload(island: Island, shape: ReplicaShape, format: Format, facts: NodeFacts) -> Reload:
    """vLLM can answer 200 to a reload of quantized weights and then generate noise. A reload names one path, too."""
    too_old = island.family == "npu" and facts.vllm_ascend and series(facts.vllm_ascend) < FIRST_NPU_RELOAD
    if shape.nodes > 1 or too_old:
        return "restart"
    return island.engine.reload or ("in-place" if format == "bf16" else "restart")


def _vllm_arguments(island: Island, shape: ReplicaShape, reload: Reload, config: dict[str, Any]) -> list[str]:
    argv = [*_ALWAYS, "--tensor-parallel-size", str(shape.tensor)]
    if shape.data > 1:
        argv += ["--data-parallel-size", str(shape.data)]
    if island.engine.expert_parallel and has_experts(config) and shape.cards > 1:
        argv.append("--enable-expert-parallel")
    if island.family == "cpu":  # there, a seeded request whose prompt is cut in two kills the engine
        argv.append("--no-enable-chunked-prefill")
    if island.family != "cpu" or island.engine.memory_share:
        argv += ["--gpu-memory-utilization", str(memory_share(island))]
    return argv + (["--worker-extension-cls", EXTENSION] if reload == "auto" else [])


def _vllm_replicas(
    island: Island,
    member: Member,
    facts: Mapping[str, NodeFacts],
    shape: ReplicaShape,
    arguments: list[str],
    reloads: bool,
) -> list[EnginePlan]:
    engine = island.engine
    node_facts = facts[member.node.name]
    width = shape.cards // shape.nodes
    program = [engine.executable] if engine.executable else ["{python}", "-m", "vllm.entrypoints.cli.main"]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    if shape.nodes > 1:
        position = next(position for position, other in enumerate(island.members) if other is member)
        head = island.members[position - position % shape.nodes]
        rank = position % shape.nodes
        local = shape.data // shape.nodes
        arguments = [*arguments, "--data-parallel-size-local", str(local)]
        arguments += [
            "--data-parallel-address",
            facts[head.node.name].address,
            "--data-parallel-rpc-port",
            "{rpc_port}",
        ]
        if rank:
            arguments += ["--headless", "--data-parallel-start-rank", str(rank * local)]
        variables |= {"VLLM_HOST_IP": node_facts.address} | (
            {"HCCL_IF_IP": node_facts.address} if island.family == "npu" else {}
        )
    else:
        variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if island.family == "cpu":  # it would take most of the host's memory, and pin its threads
        variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if island.family == "npu" and reloads:  # weights in the card's own layout can't be loaded over
        variables["VLLM_ASCEND_ENABLE_NZ"] = "0"
        has_rl_mode = node_facts.vllm_ascend and series(node_facts.vllm_ascend) >= FIRST_RL_MODE
        arguments = [*arguments, *(["--additional-config", '{"rl_config":{"enabled":true}}'] if has_rl_mode else [])]
    variables = {name: value for name, value in variables.items() if name not in member.node.env}
    replicas = []
    for start in range(0, len(member.cards), width):
        cards = member.cards[start : start + width]
        slot = len(member.node.shares) + cards[0]  # no island and no other replica has this one
        replicas.append(
            EnginePlan(
                argv=[*program, "serve", *arguments, *engine.args],
                env=environment(island, member, node_facts, cards, slot) | variables | engine.env,
                first_port=_FIRST_PORT + PORTS_PER_REPLICA * slot,
            )
        )
    return replicas
