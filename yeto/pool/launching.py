"""A launch: check everything, enter it in the journal, and start every node's agent, or none."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from yeto.config.nodes import Inventory
from yeto.config.store_address import StoreAddress
from yeto.errors import YetoError, last_lines
from yeto.exchange.assignment import Assignment
from yeto.exchange.entries import End, Launch
from yeto.exchange.heartbeats import STALE_AFTER_S, read_heartbeat
from yeto.exchange.journal import Journal
from yeto.exchange.run import Run
from yeto.exchange.state import RunState
from yeto.plan.formats import require_trainable
from yeto.plan.inputs import Inputs
from yeto.plan.placement import plan_launch, plan_workers, require_resumable
from yeto.pool.agents import launch_folder, silent_nodes, start_agent, sweep
from yeto.pool.checks import NodeReport
from yeto.pool.home import LastLaunch
from yeto.pool.preflight import Preflight, Say
from yeto.pool.remote import Remote, open_pool
from yeto.store.guarantees import require_journal_support
from yeto.store.opening import open_store

_FIRST_HEARTBEAT_S = 60
ACKNOWLEDGE_S = 8


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def _is_live(run: Run, state: RunState) -> bool:
    """Whether every one of its agents is at work."""
    if state.launch is None or state.end:
        return False
    beats = (read_heartbeat(run, node, state.launch_number) for node in state.spec.nodes)
    return all(beat and not beat[0].exited and beat[1] < STALE_AFTER_S for beat in beats)


@dataclass
class Launcher:
    inventory: Inventory
    inputs: Inputs
    address: StoreAddress
    name: str
    say: Say
    show: Callable[[Preflight], None]

    def launch(self) -> Run:
        """Returns once every agent has been heard. A run that is going as asked already is left alone."""
        spec = plan_launch(self.inventory, self.inputs)
        run = Run(open_store(self.address), self.name)
        require_journal_support(run.store)
        journal = Journal(run)
        before = journal.refresh()
        if before.launch:
            require_resumable(self.name, before.spec, spec, before.entered_steps)
        if before.end and before.end.state == "finished" and before.trained_steps == spec.job.steps:
            self.say(f"The run {self.name} has finished already. Raise `steps` to take it further.")
        elif before.launch == spec and _is_live(run, before):
            self.say(f"The run {self.name} is going already.")
        else:
            asyncio.run(self._start(journal, before))
        self._remember(run)
        return run

    def _remember(self, run: Run) -> None:
        run.mark_latest()
        LastLaunch(store=self.address, run=self.name, inventory=str(self.inventory.path.resolve())).save()

    async def _start(self, journal: Journal, before: RunState) -> None:
        async with open_pool(self.inventory.nodes, self.inventory.ssh_config) as remotes:
            preflight = Preflight(self.inventory, remotes, self.address, self.say)
            if before.end:  # what a killed supervisor left would count as someone else's
                await preflight.on_each(lambda _, remote: sweep(remote, journal.run))
            if preflight.passed:
                await preflight.inspect(may_be_busy=before.launch is not None and not before.end)
            await preflight.deploy(self.inputs)
            await preflight.check_readiness(self.inputs)
            self.show(preflight)
            preflight.require_passed()
            require_trainable(self.inputs.job, self.inputs.config or {})
            spec = plan_launch(self.inventory, self.inputs)
            self.inputs.rows.upload(journal.run)
            state = journal.append(lambda state: spec if state.launch_number == before.launch_number else None)
            if state.launch is not spec:
                self.say(f"Another launch of {self.name} was faster.")
                return
            self._remember(journal.run)
            try:
                await self._start_agents(preflight, journal.run, spec, state.launch_number, before)
            except BaseException as error:
                end = End(state="failed", reason=str(error)) if isinstance(error, Exception) else End(state="stopped")
                with contextlib.suppress(YetoError):
                    journal.end(end, state.launch_number)
                await preflight.on_each(lambda _, remote: sweep(remote, journal.run))
                raise

    async def _start_agents(self, preflight: Preflight, run: Run, spec: Launch, number: int, before: RunState) -> None:
        workers = plan_workers(self.inventory, self.inputs, spec, preflight.facts)
        folders = {
            name: launch_folder(report.seen.work_dir, run, name, number) for name, report in preflight.reports.items()
        }

        async def start(report: NodeReport, remote: Remote) -> None:
            name, access = report.node.name, preflight.access(report.node.name)
            if before.launch and not before.end:
                await sweep(remote, run)
            reward = preflight.rewards.get(name, "")
            assignment = Assignment(
                run=run.name,
                launch=number,
                node=name,
                store=access.address,
                workers=workers[name],
                reward=reward,
                folders=report.folders,
            )
            await start_agent(remote, run, folders[name], assignment, access.variables)

        async def explain(report: NodeReport, remote: Remote) -> None:
            log = await remote.errand("read_log", {"folder": folders[report.node.name]})
            raise YetoError(f"Its agent sent no heartbeat. Its log ends:\n{last_lines(log, 8) or '(nothing)'}")

        await preflight.on_each(start)
        if preflight.passed:
            await preflight.on_each(
                explain, await silent_nodes(run, number, spec.nodes, _FIRST_HEARTBEAT_S, exited=False)
            )
        preflight.require_passed()


async def clear_nodes(run: Run, state: RunState, inventory: Inventory | None) -> list[str]:
    """Wait until an ended run has left its nodes, and sweep the silent ones. Returns those still in doubt."""
    silent = await silent_nodes(run, state.launch_number, state.spec.nodes, ACKNOWLEDGE_S, exited=True)
    nodes = [node for node in inventory.nodes if node.name in silent] if inventory else []
    async with open_pool(nodes, inventory.ssh_config if inventory else None) as remotes:

        async def clear(remote: Remote) -> None:
            with contextlib.suppress(YetoError):
                if Journal(run).refresh().launch_number == state.launch_number:  # and not a newer launch's processes
                    await sweep(remote, run)
                silent.remove(remote.node.name)

        await asyncio.gather(*map(clear, remotes.values()))
    return silent
