"""The rollout worker: starts every grant as it appears, and appends each group as it finishes."""

import asyncio
import logging
import time

import aiohttp

from yeto.exchange.assignment import WorkerContext
from yeto.exchange.entries import Grant
from yeto.exchange.prompts import StoredRows
from yeto.exchange.samples import Group
from yeto.exchange.state import shard_name
from yeto.quant.writer import usable_cores
from yeto.sampler.client import EngineError
from yeto.sampler.following import follow_releases
from yeto.sampler.replica import Replica
from yeto.sampler.rollout import roll_out
from yeto.tasks.rewards import RewardPool

log = logging.getLogger(__name__)


class Sampler:
    def __init__(self, context: WorkerContext, session: aiohttp.ClientSession) -> None:
        self.context, self.journal = context, context.journal
        spec = self.journal.state.spec
        self.job, self.island = spec.job, spec.island(context.plan.island)
        self.name = self.island.sampler_name(context.assignment.node)
        self.rows = StoredRows(self.journal.run, spec.data)
        self.replicas = [Replica(command, context.plan.reloads, session) for command in context.plan.engines]
        self.rewards = RewardPool(context.assignment.reward, self.job.rollout.reward_timeout_s, min(usable_cores(), 16))
        self.appending = asyncio.Lock()
        self.position = self.in_flight = 0
        self.busy_since = 0.0

    async def run(self) -> None:
        assert self.island.format is not None
        tasks = {asyncio.create_task(follow_releases(self.context, self.island.format, self.replicas))}
        taken: set[int] = set()
        while True:
            state = await asyncio.to_thread(self.journal.refresh)
            mine = {prompt for prompt, grant in state.open.items() if grant.sampler == self.name}
            tasks |= {asyncio.create_task(self._serve(state.open[prompt])) for prompt in sorted(mine - taken)}
            taken = mine
            for replica in self.replicas:
                replica.require_alive()
            waiting_for = "grants" if self.island.format in state.releases else "the first release"
            self.context.progress.update(waiting_for=None if self.in_flight else waiting_for)
            await asyncio.sleep(self.journal.run.store.poll_seconds)
            for task in [task for task in tasks if task.done()]:
                tasks.remove(task)
                task.result()

    async def _serve(self, grant: Grant) -> None:
        if not self.in_flight:
            self.busy_since = time.monotonic()
        self.in_flight += 1
        group = await roll_out(grant, self.job, self.rows, self.replicas, self.rewards)
        if group.dropped:
            log.warning("dropping %s", group.dropped)
        await self._append(group)
        self.in_flight -= 1

    async def _append(self, group: Group) -> None:
        """One at a time, since the trainer stops reading at a gap."""
        async with self.appending:
            before, self.busy_since = self.busy_since, time.monotonic()
            key = self.journal.run.sample_key(shard_name(self.name, self.journal.incarnation), self.position)
            timed = group.model_copy(update={"seconds": self.busy_since - before})
            await asyncio.to_thread(self.journal.run.store.put, key, timed.encode())
            self.position += 1
            self.context.progress.update(groups=self.position)


async def sample(context: WorkerContext) -> None:
    # A server closes an idle connection when it likes, and a request that races with that is lost.
    connector = aiohttp.TCPConnector(limit=512, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        sampler = Sampler(context, session)
        try:
            await sampler.run()
        except EngineError:
            await asyncio.sleep(1)  # a dying engine drops its connections first, and its exit says more
            for replica in sampler.replicas:
                replica.require_alive()
            raise
