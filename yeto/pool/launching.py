"""A launch: check everything, append it to the journal, and start every node's agent, or none."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from yeto.config.nodes import Inventory
from yeto.config.store_address import StoreAddress
from yeto.errors import YetoError, last_lines, some
from yeto.exchange.assignment import Assignment
from yeto.exchange.entries import End, Launch
from yeto.exchange.heartbeats import cost_so_far, live_nodes, read_heartbeats
from yeto.exchange.journal import Journal
from yeto.exchange.run import Run
from yeto.exchange.state import RunState
from yeto.plan.formats import require_trainable
from yeto.plan.inputs import Inputs, require_images_supported
from yeto.plan.placement import card_watch, node_identity, plan_launch, plan_workers
from yeto.plan.resuming import require_resumable, undisturbed_nodes
from yeto.pool import island_checks
from yeto.pool.agents import launch_folder, silent_nodes, start_agent, sweep
from yeto.pool.bundles import Bundle, own_code
from yeto.pool.checks import NodeReport
from yeto.pool.home import LastLaunch
from yeto.pool.preflight import Preflight, Say
from yeto.pool.remote import Remote, open_pool
from yeto.store.guarantees import require_journal_support
from yeto.store.opening import open_store

_FIRST_HEARTBEAT_S = 60


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


@dataclass
class Launcher:
    inventory: Inventory
    inputs: Inputs
    address: StoreAddress
    name: str
    say: Say
    show: Callable[[Preflight], None]
    tries_kernels: bool = False
    """Whether the preflight also tries all of the vendors' fast calls, and not only the trainer those it needs."""

    def launch(self) -> Run:
        """Returns once every agent has been heard. Nodes that are going as asked already are left alone."""
        plan_launch(self.inventory, self.inputs)  # what it refuses needs no store
        run = Run(open_store(self.address), self.name)
        require_journal_support(run.store)
        journal = Journal(run)
        before = journal.refresh()
        self._keep_stored_rows(before)
        self._keep_routing_off(before)
        spec = self._spec(run, before)
        if before.end and before.end.state == "finished" and before.trained_steps == spec.job.steps:
            self.say(f"The run {self.name} has finished already. Raise `steps` to take it further.")
        elif not self._is_going(before, spec):
            asyncio.run(self._start(journal, before))
        self._remember(run)
        return run

    def _keep_stored_rows(self, before: RunState) -> None:
        """A run whose rows were stored without their messages' tool calls goes on with those rows."""
        data = self.inputs.data
        if before.launch and before.spec.data != data.rows.dataset:
            earlier_rows = data.rows.without_tool_calls()
            if earlier_rows.dataset == before.spec.data:
                data.rows = earlier_rows

    def _keep_routing_off(self, before: RunState) -> None:
        """A run that has not replayed its routing starts to only if the job says so."""
        job = self.inputs.job
        if before.launch and before.spec.job.trainer.replay_routing is False and job.trainer.replay_routing is None:
            settings = job.trainer.model_copy(update={"replay_routing": False})
            self.inputs.job = job.model_copy(update={"trainer": settings})

    def _spec(self, run: Run, before: RunState) -> Launch:
        spec = plan_launch(self.inventory, self.inputs)
        code = [own_code().name, *(Bundle("function", files).name for files in self.inputs.functions.values())]
        spec = spec.model_copy(
            update={"identities": {node.name: node_identity(node, self.name, code) for node in self.inventory.nodes}}
        )
        if not before.launch:
            return spec
        require_resumable(self.name, before.spec, spec, before.entered_steps)
        return spec.model_copy(update={"kept": undisturbed_nodes(before, spec, live_nodes(run, before))})

    def _is_going(self, before: RunState, spec: Launch) -> bool:
        going = bool(spec.kept) and spec.kept == spec.nodes == before.spec.nodes and not before.excluded
        if going:
            self.say(f"The run {self.name} is going already.")
        return going

    def _remember(self, run: Run) -> None:
        run.mark_latest()
        LastLaunch(store=self.address, run=self.name, inventory=str(self.inventory.path.resolve())).save()

    async def _check(self, preflight: Preflight, run: Run, before: RunState) -> None:
        if before.end:  # what a killed supervisor left would count as someone else's
            await preflight.on_each(lambda _, remote: sweep(remote, run))
        if preflight.passed:
            await preflight.inspect(may_be_busy=set() if before.end else set(before.agents))
        await preflight.deploy(self.inputs)
        await preflight.check_readiness(self.inputs)
        if self.tries_kernels and preflight.passed:
            await island_checks.try_kernels(preflight)
        self.show(preflight)
        preflight.require_passed()
        require_trainable(self.inputs.job, self.inputs.config or {}, self.inventory)
        require_images_supported(self.inputs)

    async def _start(self, journal: Journal, before: RunState) -> None:
        run = journal.run
        data = self.inputs.data
        async with open_pool(self.inventory.nodes, self.inventory.ssh_config) as remotes:
            preflight = Preflight(self.inventory, remotes, self.address, self.say)
            await self._check(preflight, run, before)
            data.images.upload(run)
            for rows in filter(None, (data.rows, data.held_out)):
                rows.upload(run)
            now = journal.refresh()
            if now.launch_number != before.launch_number:
                self.say(f"Another launch of {self.name} was faster.")
                return
            spec = self._spec(run, now)
            if self._is_going(now, spec):
                return
            facts = preflight.facts
            addresses = {node: (facts[node].address, facts[node].free_port) for node in spec.trainer.cards}
            versions = {name: report.seen.versions for name, report in preflight.reports.items()}
            cost = cost_so_far(run, now, read_heartbeats(run, now)) if now.launch else 0
            spec = spec.model_copy(update={"addresses": addresses, "versions": versions, "earlier_cost": cost})
            state = journal.append(lambda state: spec if state.launch_number == before.launch_number else None)
            if state.launch is not spec:
                self.say(f"Another launch of {self.name} was faster.")
                return
            self._remember(run)
            await self._start_or_undo(preflight, journal, state, sweep_first=bool(now.launch and not before.end))

    async def _start_or_undo(
        self, preflight: Preflight, journal: Journal, state: RunState, *, sweep_first: bool
    ) -> None:
        new = [node for node, launch in state.agents.items() if launch == state.launch_number]
        kept = [node for node in state.agents if node not in new]
        if kept:
            self.say(f"Leaving {some(kept)} at work.")
        try:
            await self._start_agents(preflight, journal.run, state, new, sweep_first)
        except BaseException as error:
            if not kept:  # the others will find these nodes silent, and go on without them
                end = End(state="failed", reason=str(error)) if isinstance(error, Exception) else End(state="stopped")
                with contextlib.suppress(YetoError):
                    journal.end(end, state.launch_number)
            await preflight.on_each(lambda _, remote: sweep(remote, journal.run), new)
            raise

    async def _start_agents(
        self, preflight: Preflight, run: Run, state: RunState, nodes: list[str], sweep_first: bool
    ) -> None:
        number = state.launch_number
        workers = plan_workers(self.inventory, self.inputs, state.spec, preflight.facts)
        folders = {name: launch_folder(preflight.reports[name].seen.work_dir, run, name, number) for name in nodes}

        async def start(report: NodeReport, remote: Remote) -> None:
            name = report.node.name
            access = preflight.access(report.node.name)
            if sweep_first:
                await sweep(remote, run)
            assignment = Assignment(
                run=run.name,
                launch=number,
                node=name,
                store=access.address,
                workers=workers[name],
                functions=report.functions,
                cards=card_watch(report.node, state.spec),
                folders=report.folders,
            )
            await start_agent(remote, run, folders[name], assignment, access.variables)

        async def explain(report: NodeReport, remote: Remote) -> None:
            log = await remote.call("read_log", {"folder": folders[report.node.name]})
            raise YetoError(f"Its agent sent no heartbeat. Its log ends:\n{last_lines(log, 8) or '(nothing)'}")

        await preflight.on_each(start, nodes)
        if preflight.passed:
            silent = await silent_nodes(run, dict.fromkeys(nodes, number), _FIRST_HEARTBEAT_S, exited=False)
            await preflight.on_each(explain, silent)
        preflight.require_passed()
