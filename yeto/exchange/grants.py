"""Grants, the run's only flow control, as a pure function of its state."""

import heapq
from collections import Counter
from collections.abc import Mapping, Set

from yeto.exchange.entries import Grant, Grants
from yeto.exchange.prompts import place_of
from yeto.exchange.state import RunState


def samplers_of(state: RunState) -> list[str]:
    islands = (island for island in state.spec.islands if island.role == "sampler")
    return [island.sampler_name(node) for island in islands for node in island.cards]


def next_grants(state: RunState, delivered: Set[int], speeds: Mapping[str, float]) -> Grants | None:
    """Fill the budget, giving each prompt to the sampler that would finish it first.

    With release r out, the prompts of steps up to r + 1 + staleness may be granted. A dropped prompt does not count,
    so it gives its budget back. `delivered` are the open prompts whose group has arrived.
    """
    job, released = state.spec.job, state.released_step
    if released is None:
        return None
    steps = min(released + 1 + min(job.rollout.staleness, job.rollout.max_age), job.steps)
    room = int(steps * job.rollout.prompts_per_step) - (state.next_prompt - state.dropped)
    samplers = samplers_of(state)
    waiting = [grant for grant in state.open.values() if grant.prompt not in delivered]
    orphaned = [grant.prompt for grant in waiting if grant.sampler not in samplers]
    backlog = Counter(grant.sampler for grant in waiting)
    # One that has not been measured counts as the fastest, so that it gets its chance.
    speed = {sampler: speeds.get(sampler) or max(speeds.values(), default=1.0) for sampler in samplers}
    queue = sorted(((backlog[sampler] + 1) / speed[sampler], sampler) for sampler in samplers)
    grants = []
    for prompt in [*orphaned, *range(state.next_prompt, state.next_prompt + room)]:
        finish, sampler = queue[0]
        heapq.heapreplace(queue, (finish + 1 / speed[sampler], sampler))
        epoch, row = place_of(prompt, state.spec.data.rows, job.seed)
        grants.append(Grant(prompt=prompt, epoch=epoch, row=row, sampler=sampler, oldest_release=released))
    return Grants(grants=grants) if grants else None
