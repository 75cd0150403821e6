"""The rollout worker: starts every grant as it appears, and appends each group as it finishes."""

import asyncio
import functools
import logging
import time
from collections import deque

import aiohttp

from yeto.exchange.journal.state import shard_name
from yeto.exchange.journal.steps import Grant
from yeto.exchange.nodes.assignment import WorkerContext, island_folder, nearby_packs
from yeto.exchange.nodes.colocation import SamplerClaim
from yeto.exchange.prompts import StoredRows, read_image, write_image
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.patched_copy import PatchingMirror
from yeto.exchange.samples import CallCounts, Group
from yeto.sampler.colocation import share_cards
from yeto.sampler.pace_report import report_pace
from yeto.sampler.rollouts.context import RolloutContext, Sampling
from yeto.sampler.rollouts.prompts import Prompter
from yeto.sampler.rollouts.rollout import Rollout
from yeto.sampler.running_groups import RunningNotice
from yeto.sampler.task_loop import TaskLoop
from yeto.sampler.weight_updater import WeightUpdater
from yeto.serving.client import engine_session
from yeto.serving.multi_node import HeadNode, follow_head
from yeto.serving.process import CannotStart, engine_link
from yeto.serving.replica import ProbeMissed, Replica, Settings
from yeto.serving.replica_pool import ReplicaPool
from yeto.tasks.environments.sessions import Environments
from yeto.tasks.harness.runner import harness_of
from yeto.tasks.rewards.dispatch import Rewards
from yeto.tasks.rewards.judge_client import JudgeClient
from yeto.tasks.tools import ToolRunner
from yeto.tasks.workers.pool import CallMeter, sandbox_calls

log = logging.getLogger(__name__)
_RECENT_GROUPS = 256
_LOOK_FOR_LOST_S = 10


class Sampler(TaskLoop):
    def __init__(self, context: WorkerContext, mirror: PatchingMirror, session: aiohttp.ClientSession) -> None:
        spec = context.journal.state.spec
        node = context.assignment.node
        self.job = spec.job
        self.island = spec.island(context.plan.island)
        assert self.island.format is not None
        self.name = self.island.sampler_name(node)
        self.rows = StoredRows(context.journal.run, spec.data)
        peers = self.island.replica_nodes(node)[1:]
        head = HeadNode(context, peers) if peers else None
        abilities = context.plan.abilities
        tolerance = self.job.release.tolerance(self.island.format)
        settings = Settings(
            context.plan.reload,
            tolerance,
            self.job.faults.hang_s,
            temperature=self.job.rollout.temperature,
            sleeps=abilities.sleeps,
            keeps_cache=self.job.release.keep_cache,
        )
        link = engine_link(self.island.name)
        replicas = [Replica(plan, settings, session, link, head) for plan in context.plan.engines]
        replica_pool = ReplicaPool(
            replicas,
            interrupts=self.job.rollout.partial,
            head=head,
            maps_files=abilities.maps_files,
            starts_asleep=self.island.takes_turns,
        )
        super().__init__(context, replica_pool)
        places = context.assignment.functions
        samplers = len(self.journal.state.samplers()) or 1
        judge = JudgeClient(self.journal.run, self.name) if self.job.judge else None
        self.rollout_context = RolloutContext(
            self.job,
            context.plan.context,
            self.replica_pool,
            Rewards(self.job, places, patient=True, samplers=samplers, judge=judge),
            Prompter(self.job, ToolRunner(self.job, places)),
            functools.partial(read_image, self.journal.run),
            abilities,
            Environments(self.job, places, samplers=samplers),
            functools.partial(write_image, self.journal.run),
            harness_of(self.job, places, samplers, island_folder(self.journal.incarnation)),
        )
        self.weight_updater = WeightUpdater(context, self.island.format, mirror, self.rollout_context, head)
        self.appending = asyncio.Lock()
        self._store_meter = CallMeter()
        self.position = self.in_flight = 0
        self._taken: set[int] = set()
        """The open prompts that have been started."""
        self._unmerged: dict[int, int] = {}
        """By position in the shard, the prompts whose groups no step has taken yet."""
        self._notice = RunningNotice(self.journal, shard_name(self.name, self.journal.incarnation), replica_pool)
        self.busy_since = 0.0
        self.recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_GROUPS)
        """When each of the last groups was done, and the seconds that it took."""

    async def prepare(self) -> None:
        await self.rollout_context.prompter.prepare()
        self.start(self.weight_updater.run())
        self.start(report_pace(self.context, self.replica_pool.replicas, self.weight_updater.mirror))
        self.start(self._replace_lost_groups())
        self.start(self._notice.run())
        if self.island.takes_turns:
            claim = SamplerClaim(self.journal.incarnation)
            self.start(share_cards(self.replica_pool, claim, self.weight_updater.head))

    async def poll(self) -> None:
        state = await asyncio.to_thread(self.journal.refresh)
        for prompt, grant in state.open.items():  # in the order of the grants, which puts long rows first
            if grant.sampler == self.name and prompt not in self._taken:
                self._taken.add(prompt)
                self.start(self._serve(grant))
        self._taken &= state.open.keys()
        self.context.progress.update(swap_share=round(self.replica_pool.swap_share, 3))

    def waiting_for(self) -> str | None:
        if self.rollout_context.rewards.waiting_for:
            return self.rollout_context.rewards.waiting_for
        environments = self.rollout_context.environments
        if environments and environments.outage:
            return f"the environment, which raises {environments.outage[:200]}"
        if self.in_flight or self.weight_updater.is_validating:
            return None
        return "grants" if self.island.format in self.journal.state.releases else "the first release"

    def _sample_key(self, position: int) -> str:
        return self.journal.run.sample_key(shard_name(self.name, self.journal.incarnation), position)

    async def _replace_lost_groups(self) -> None:
        """Make groups again that have vanished from the store, since the trainer stops reading at a gap."""
        store = self.journal.run.store
        while True:
            await asyncio.sleep(_LOOK_FOR_LOST_S)
            merged = self.journal.state.positions[shard_name(self.name, self.journal.incarnation)]
            self._unmerged = {position: prompt for position, prompt in self._unmerged.items() if position >= merged}
            if self.in_flight:  # a gap holds up the run only once the sampler is idle
                continue
            for position, prompt in list(self._unmerged.items()):
                if await asyncio.to_thread(store.size, self._sample_key(position)) is None:
                    await self._replace(position, prompt)

    async def _replace(self, position: int, prompt: int) -> None:
        state = await asyncio.to_thread(self.journal.refresh)
        if position < state.positions[shard_name(self.name, self.journal.incarnation)]:
            return  # it was trained on, and pruned
        log.warning("%s is lost, and is made again", self._sample_key(position))
        grant = state.open.get(prompt)
        group = await self._answer(grant) if grant else Group(prompt=prompt, dropped="its prompt is closed")
        signed = group.model_copy(update={"island": self.island.name})
        await asyncio.to_thread(self.journal.run.store.put, self._sample_key(position), signed.encode())

    async def _serve(self, grant: Grant) -> None:
        if not self.in_flight:
            self.busy_since = time.monotonic()
        self.in_flight += 1
        await self._append(await self._answer(grant))
        self.in_flight -= 1

    async def _answer(self, grant: Grant) -> Group:
        row = await asyncio.to_thread(self.rows.__getitem__, grant.row)
        settings = self.job.rollout
        sampling = Sampling(
            settings.answers_per_prompt, settings.temperature, keeps_routes=self.context.plan.abilities.reports_routes
        )
        oldest = self.weight_updater.wanted_step(grant.oldest_release)
        self._notice.add(grant.prompt, oldest)
        rollout = Rollout(self.rollout_context, row, sampling, grant.prompt, oldest)
        group = await rollout.group(grant.row)
        for failure in {answer.failure for answer in group.answers if answer.failure}:
            log.warning("row %d: giving rollout.failure_reward, as %s", grant.row + 1, failure)
        for incident in {answer.incident for answer in group.answers if answer.incident}:
            log.warning("row %d: an episode was scored, although %s", grant.row + 1, incident)
        if group.dropped:
            log.warning("dropping %s", group.dropped)
        return group.model_copy(update={"data_source": row.data_source})

    def _take_call_counts(self) -> dict[str, CallCounts]:
        context = self.rollout_context
        meters = {**context.rewards.meters, "tools": context.prompter.tool_runner.pool.meter}
        if context.environments:
            meters["environment"] = context.environments.meter
        if context.harness:
            meters["harness"] = context.harness.meter
        counts = {kind: meter.take() for kind, meter in meters.items()}
        counts |= {"sandbox": sandbox_calls(), "store": self._store_meter.take()}
        return {kind: count for kind, count in counts.items() if count.calls}

    async def _append(self, group: Group) -> None:
        """Write the group to the shard. Groups go one at a time, since the trainer stops reading at a gap."""
        async with self.appending:
            before = self.busy_since
            self.busy_since = time.monotonic()
            key = self._sample_key(self.position)
            signature = {
                "seconds": self.busy_since - before,
                "island": self.island.name,
                "release_s": self.weight_updater.release_s,
                "pause_s": max(self.replica_pool.pauses_s, default=None),
                "calls": self._take_call_counts() if group.answers else {},  # no step reads a dropped group
            }
            signed = group.model_copy(update=signature)
            with self._store_meter.timing():
                await asyncio.to_thread(self.journal.run.store.put, key, signed.encode())
            self._unmerged[self.position] = group.prompt
            self.position += 1
            self.recent.append((self.busy_since, signed.seconds))
            elapsed = max(self.busy_since - self.recent[0][0] + self.recent[0][1], 1e-3)
            idle = max(0.0, 1 - sum(seconds for _, seconds in self.recent) / elapsed)
            self.context.progress.update(groups=self.position, groups_per_s=len(self.recent) / elapsed, idle_share=idle)


async def sample(context: WorkerContext) -> None:
    run = context.journal.run
    island = context.journal.state.spec.island(context.plan.island)
    assert island.format is not None
    stream = Stream(run.store, run.stream(island.format), nearby_packs() if island.takes_turns else None)
    mirror = PatchingMirror(stream, island_folder(context.journal.incarnation) / "releases")
    head = island.replica_nodes(context.assignment.node)[0]
    async with engine_session() as session:
        if head == context.assignment.node:
            try:
                await Sampler(context, mirror, session).run()
            except (CannotStart, ProbeMissed):
                await asyncio.to_thread(mirror.verify)  # a bad disk is no reason to end the run
                raise
        else:
            await follow_head(context, head, mirror, session)
