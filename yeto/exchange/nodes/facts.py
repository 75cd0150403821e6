"""What the preflight learns of a node, and the variables that an island's processes get there."""

from dataclasses import dataclass

from yeto.config.nodes import Island, Member, Node
from yeto.hardware.environment import VISIBLE_DEVICES, island_environment
from yeto.hardware.tuning import not_yet_set, trainer_tuning

FIRST_RENDEZVOUS_PORT = 29500


@dataclass(frozen=True)
class NodeFacts:
    """What the preflight learns of a node. A dry run has the defaults."""

    address: str = "{address}"
    interface: str | None = "{interface}"
    free_port: int = FIRST_RENDEZVOUS_PORT
    cores: int | None = None
    cache_root: str = "{cache}"
    vllm_ascend: str | None = None
    trainer_packages: str | None = None
    vllm: str | None = None
    granted_devices: tuple[str, ...] = ()
    """What a scheduler calls the node's cards, if it has given the job only some of the machine's."""
    set_variables: frozenset[str] = frozenset()
    """The names of those that its image, its `setup` or its login has set."""
    preload_with_jemalloc: str | None = None
    """A value of LD_PRELOAD that has been seen to work there."""


def tuned(tuning: dict[str, str], node: Node, facts: NodeFacts) -> dict[str, str]:
    """The variables of a trainer's or an engine's tuning that the node does not set itself."""
    variables = not_yet_set(tuning, {*facts.set_variables, *node.env})
    if node.family == "npu" and facts.preload_with_jemalloc:
        variables["LD_PRELOAD"] = facts.preload_with_jemalloc
    return variables


def environment(
    island: Island, member: Member, facts: NodeFacts, cards: tuple[int, ...] | None = None, slot: int = 0
) -> dict[str, str]:
    node = member.node
    alone_on_cpu = len(island.members) == 1 and island.family == "cpu"
    indexes = [node.runtime_index(card) for card in cards or member.cards]
    variables = island_environment(
        node.family,
        indexes,
        fabric=node.fabric,
        interface=node.interface or ("lo" if alone_on_cpu else facts.interface),
        slot=slot or member.slot,
        cache_root=facts.cache_root,
    )
    if facts.granted_devices and node.family != "cpu":
        variables[VISIBLE_DEVICES[node.family]] = ",".join(facts.granted_devices[index] for index in indexes)
    if facts.cores:
        variables["OMP_NUM_THREADS"] = str(max(1, facts.cores // node.cards))
    if island.role == "trainer":
        has_whole_node = len(member.cards) == node.cards and node.source != "slurm"
        variables |= tuned(trainer_tuning(node.family, node.card or "", has_whole_node=has_whole_node), node, facts)
    # The node's own are set already, by a way that keeps them off command lines and out of reports.
    return {name: value for name, value in variables.items() if name not in node.env}
