"""What an agent enters in the journal. Every agent runs the same pure rules, so none has to lead."""

from collections.abc import Mapping, Set

from yeto.exchange.entries import End, Entry, Start
from yeto.exchange.state import RunState

SILENCE_LIMIT_S = 90.0


def watched_node(state: RunState, node: str) -> str | None:
    """Each node watches the next one, so the requests per node don't grow with the pool."""
    nodes = state.spec.nodes
    return nodes[(nodes.index(node) + 1) % len(nodes)] if len(nodes) > 1 else None


def decide(
    state: RunState, launch: int, islands: Set[str], exits: Mapping[str, str], silence: Mapping[str, float]
) -> Entry | None:
    """`islands` are this node's, `exits` tells how any of their workers ended, and `silence` is in seconds by node."""
    if state.end or state.launch_number != launch:
        return None
    if exits:
        return End(state="failed", reason=next(iter(exits.values())))
    for node, seconds in silence.items():
        if seconds > SILENCE_LIMIT_S:
            return End(
                state="failed",
                reason=f"The node {node} has been silent for {seconds:.0f} s. Check it, and launch again.",
            )
    return next((Start(island=island) for island in sorted(islands) if island not in state.incarnations), None)
