"""The sampler's side of `role: both`: its engines wake when they have work, and sleep when the trainer asks."""

import asyncio

from yeto.exchange.nodes.colocation import SamplerClaim
from yeto.serving.multi_node import HeadNode
from yeto.serving.replica_pool import ReplicaPool

_POLL_S = 0.02


async def _peers_have_cards(head: HeadNode, claim: SamplerClaim) -> bool:
    await head.set_turn(holds_cards=True)
    while not claim.is_contested:
        if await head.peers_are_in_turn():
            return True
    return False


async def share_cards(pool: ReplicaPool, claim: SamplerClaim, head: HeadNode | None) -> None:
    """Take the cards whenever the pool has work, and give them back when the trainer asks. Never returns."""
    while True:
        while not (pool.needs_cards and claim.try_to_take()):
            await asyncio.sleep(_POLL_S)
        if not head or await _peers_have_cards(head, claim):
            await pool.wake()
            while not claim.is_contested:
                await asyncio.sleep(_POLL_S)
            await pool.sleep()
        if head:
            if not all(replica.process for replica in pool.replicas):
                await head.stop_peers()
            await head.set_turn(holds_cards=False)
        claim.give_back()
