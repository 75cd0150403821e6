"""The trainer's command on one node."""

from yeto.config.nodes import Island, Member
from yeto.exchange.nodes.assignment import WorkerPlan
from yeto.exchange.nodes.facts import NodeFacts, environment


def torchrun(island: Island, member: Member, leader: NodeFacts, *program: str, with_spares: bool = False) -> list[str]:
    """The command that starts a node's ranks. torchrun restarts nothing, since only the journal says what runs."""
    count = len(island.members if with_spares else island.working)
    argv = [
        "{python}",
        "-m",
        "torch.distributed.run",
        f"--nnodes={count}",
        f"--nproc-per-node={len(member.cards)}",
    ]
    argv += ["--max-restarts=0", "--rdzv-id", "{incarnation}"]
    if count == 1:
        argv += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        rank = next(rank for rank, other in enumerate(island.members) if other is member)
        argv += [f"--node-rank={rank}", f"--master-addr={leader.address}", f"--master-port={leader.free_port}"]
    return [*argv, "-m", *program]


def trainer_plan(island: Island, member: Member, facts: NodeFacts, leader: NodeFacts, grace_s: float) -> WorkerPlan:
    return WorkerPlan(
        island=island.name,
        argv=torchrun(island, member, leader, "yeto.trainer"),
        env=environment(island, member, facts) | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(round(grace_s))},
        packages=facts.trainer_packages,
    )
