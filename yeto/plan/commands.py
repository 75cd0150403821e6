"""The command and the environment of every process that a node will run."""

from dataclasses import dataclass
from typing import Any

from yeto.config.job import Format, Job
from yeto.config.nodes import Island, Member
from yeto.exchange.assignment import Command, WorkerPlan
from yeto.hardware.environment import island_environment
from yeto.quant.checkpoint import text_config
from yeto.quant.families import has_experts
from yeto.sampler.client import MODEL_NAME

FIRST_RENDEZVOUS_PORT = 29500
_FIRST_VLLM_PORT = 21000


@dataclass(frozen=True)
class NodeFacts:
    """What the preflight learns of a node. A dry run has the defaults."""

    address: str = "{address}"
    interface: str | None = "{interface}"
    free_port: int = FIRST_RENDEZVOUS_PORT
    cores: int | None = None
    cache_root: str = "{cache}"


def environment(
    island: Island, member: Member, facts: NodeFacts, cards: tuple[int, ...] | None = None, slot: int = 0
) -> dict[str, str]:
    node = member.node
    alone_on_cpu = len(island.members) == 1 and island.family == "cpu"
    variables = island_environment(
        node.family,
        cards or member.cards,
        fabric=node.fabric,
        interface=node.interface or ("lo" if alone_on_cpu else facts.interface),
        slot=slot or member.slot,
        cache_root=facts.cache_root,
    )
    if facts.cores:
        variables["OMP_NUM_THREADS"] = str(max(1, facts.cores // node.cards))
    # The node's own are set already, by a way that keeps them off command lines and out of reports.
    return {name: value for name, value in variables.items() if name not in node.env}


def torchrun(island: Island, member: Member, leader: NodeFacts, *program: str) -> list[str]:
    """It restarts nothing: only the journal says what runs."""
    argv = [
        "{python}",
        "-m",
        "torch.distributed.run",
        f"--nnodes={len(island.members)}",
        f"--nproc-per-node={len(member.cards)}",
    ]
    argv += ["--max-restarts=0", "--rdzv-id", "{incarnation}"]
    if len(island.members) == 1:
        argv += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        rank = next(rank for rank, each in enumerate(island.members) if each is member)
        argv += [f"--node-rank={rank}", f"--master-addr={leader.address}", f"--master-port={leader.free_port}"]
    return [*argv, "-m", *program]


def trainer_plan(island: Island, member: Member, facts: NodeFacts, leader: NodeFacts) -> WorkerPlan:
    return WorkerPlan(
        island=island.name,
        argv=torchrun(island, member, leader, "yeto.trainer"),
        env=environment(island, member, facts),
    )


def sampler_plan(
    island: Island, member: Member, facts: NodeFacts, format: Format, job: Job, config: dict[str, Any]
) -> WorkerPlan:
    length = job.rollout.max_prompt_tokens + job.rollout.max_new_tokens
    length = min(length, text_config(config).get("max_position_embeddings") or length)
    shared = ["{release}", "--port", "{port}", "--served-model-name", MODEL_NAME, "--max-model-len", str(length)]
    variables = environment(island, member, facts)
    if island.family == "cpu":
        engines = [Command(argv=["{python}", "-m", "yeto.engine", *shared], env={}) for _ in member.cards]
    else:
        engines = _vllm_replicas(island, member, facts, shared, config)
    # vLLM can answer 200 to a reload of quantized weights, and then generate noise.
    reloads = island.family == "cpu" or format == "bf16"
    return WorkerPlan(
        island=island.name, argv=["{python}", "-m", "yeto.sampler"], env=variables, engines=engines, reloads=reloads
    )


def _vllm_replicas(
    island: Island, member: Member, facts: NodeFacts, shared: list[str], config: dict[str, Any]
) -> list[Command]:
    """Replicas as wide as the model's heads allow."""
    count, text = len(member.cards), text_config(config)
    heads, shared_heads = text.get("num_attention_heads") or count, text.get("num_key_value_heads") or count
    width = max(
        size
        for size in range(1, count + 1)
        if count % size == 0 and heads % size == 0 and 0 in (shared_heads % size, size % shared_heads)
    )
    argv = [
        "{python}",
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        *shared,
        "--host",
        "127.0.0.1",
        "--dtype",
        "bfloat16",
    ]
    argv += [
        "--tensor-parallel-size",
        str(width),
        "--generation-config",
        "vllm",
        "--logprobs-mode",
        "processed_logprobs",
    ]
    argv += ["--enable-expert-parallel"] if has_experts(config) and width > 1 else []
    replicas = []
    for start in range(0, count, width):
        cards = member.cards[start : start + width]
        slot = len(member.node.shares) + cards[0]  # no island and no other replica has this one
        own = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_PORT": str(_FIRST_VLLM_PORT + 100 * slot)}
        own = {name: value for name, value in own.items() if name not in member.node.env}
        replicas.append(Command(argv=argv, env=environment(island, member, facts, cards, slot) | own))
    return replicas
