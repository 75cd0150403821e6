"""A launch: check everything, append it to the journal, and start every node agent, or none."""

import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from yeto.config.nodes import Inventory, Node
from yeto.config.secret_options import option_variables
from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput, YetoError, last_lines, some
from yeto.exchange.journal.entries import End
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.launch import Checkpointed, Launch
from yeto.exchange.journal.state import RunState
from yeto.exchange.nodes.assignment import Assignment, WorkerPlan
from yeto.exchange.nodes.heartbeats import beating_nodes, cost_so_far, live_nodes, read_heartbeats
from yeto.exchange.nodes.inspections import Inspection, write_inspection
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.verification import build_problems
from yeto.exchange.run import Run
from yeto.plan.formats import require_trainable, with_formats_of
from yeto.plan.inputs import Inputs, require_images_supported
from yeto.plan.measured import for_a_resume
from yeto.plan.model_check import model_check_notes
from yeto.plan.origins import find_checkpoint, origin_at, parse_origin
from yeto.plan.placement import (
    card_watch,
    node_identity,
    plan_launch,
    plan_workers,
    quantization_notes,
    role_notes,
    shown_worker,
)
from yeto.plan.resume import earlier_settings, require_resumable, undisturbed_nodes
from yeto.plan.row_records import require_usable_record
from yeto.plan.stored_rows import rows_after, rows_for_resume
from yeto.pool import slurm
from yeto.pool.agents import launch_folder, run_label, silent_nodes, start_agent, sweep
from yeto.pool.deploy.bundles import Bundle, own_code
from yeto.pool.home import LastLaunch
from yeto.pool.preflight import island_checks
from yeto.pool.preflight.harbor import check_harbor_tasks
from yeto.pool.preflight.node_checks import NodeReport
from yeto.pool.preflight.stages import Preflight, Say
from yeto.pool.remote import Remote, open_pool
from yeto.store.factory import open_store
from yeto.store.guarantees import require_journal_support

_FIRST_HEARTBEAT_S = 60


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def _inspection(preflight: Preflight, workers: dict[str, list[WorkerPlan]]) -> Inspection:
    reports = preflight.reports
    return Inspection(
        card_tables={
            name: "\n".join(result["output"] for result in report.host_outputs or report.seen.outputs)
            for name, report in reports.items()
        },
        warnings={name: report.warnings for name, report in reports.items()},
        workers={name: list(map(shown_worker, plans)) for name, plans in workers.items()},
    )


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
    origin: str | None = None
    """`RUN[:STEP]`, for a new run that starts from another's checkpoint."""
    _found_origin: tuple[Journal, Checkpointed] | None = None

    def launch(self, on_checked: Callable[[], None] = lambda: None) -> Run:
        """Start the run, and return once every node agent has been heard.

        Nodes that are going as asked already are left alone. `on_checked` is called once the store has settled the
        run's rows and steps, and before the preflight.
        """
        check_harbor_tasks(self.inputs, self.inventory, self.say)
        journal, spec = self.check_against_store()
        on_checked()
        run = journal.run
        before = journal.state
        if self.is_complete(run, before, spec):
            self.say(f"The run {self.name} has finished already. Raise `steps` to take it further.")
        elif not self._is_going(before, spec):
            asyncio.run(self._start(journal, before))
        self._remember(run)
        return run

    def check_against_store(self) -> tuple[Journal, Launch]:
        """Make every check that needs the store and no node. Returns the journal, and the launch entry for it."""
        plan_launch(self.inventory, self.inputs)  # what it refuses needs no store
        run = Run(open_store(self.address), self.name)
        require_journal_support(run.store)
        run.store.mark()
        journal = Journal(run)
        before = journal.look_for_gaps()
        if before.launch:
            self._take_over_from_earlier_launch(run, before.spec)
            self.inputs.job = for_a_resume(self.inputs.job, journal)
        elif self.origin:
            self._take_over_from_origin(run, self.origin)
        self._keep_routing_off(before)
        return journal, self._spec(run, before)

    def _take_over_from_earlier_launch(self, run: Run, before: Launch) -> None:
        """A resumed run keeps its rows and its formats."""
        inputs = self.inputs
        read = inputs.data
        inputs.data = rows_for_resume(inputs.job, read, run, before)
        if inputs.data.rows is not read.rows:
            self.say("The run keeps its stored rows, although its files would now give it others.")
        self.inventory = with_formats_of(before, self.inventory, inputs.config)
        if inputs.job.epochs and inputs.job.epochs == before.job.epochs:
            inputs.job = inputs.job.model_copy(update={"steps": before.job.steps})
        else:
            inputs.count_steps(before.first_step - 1)

    def _take_over_from_origin(self, run: Run, origin: str) -> None:
        """A branch keeps its origin's held-out rows and grid, and counts its epochs from the checkpoint on."""
        inputs = self.inputs
        self._found_origin = self._found_origin or find_checkpoint(run.store, origin)
        journal, checkpoint = self._found_origin
        inputs.data = rows_after(inputs.job, inputs.data, inputs.token_counter, journal, checkpoint.journal)
        if journal.state.spec.grid:
            self.inventory = with_formats_of(journal.state.spec, self.inventory, inputs.config)
        inputs.count_steps(checkpoint.step)

    def is_complete(self, run: Run, before: RunState, spec: Launch) -> bool:
        """Whether the run has finished this job, and its last weights are whole."""
        if not before.end or before.end.state != "finished" or before.trained_steps != spec.job.steps:
            return False
        for format, release in before.releases.items():
            if release.step != before.trained_steps:
                continue
            problem = next(build_problems(Stream(run.store, run.stream(format)), release), None)
            if problem:
                self.say(f"{problem} Publishing the last weights again.")
                return False
        return True

    def _keep_routing_off(self, before: RunState) -> None:
        """A run that has not replayed its routing starts to only if the job says so."""
        job = self.inputs.job
        if before.launch and before.spec.job.trainer.replay_routing is False and job.trainer.replay_routing is None:
            settings = job.trainer.model_copy(update={"replay_routing": False})
            self.inputs.job = job.model_copy(update={"trainer": settings})

    def _spec(self, run: Run, before: RunState) -> Launch:
        """The launch entry, with what it takes over from the run's earlier launch or from its origin."""
        spec = plan_launch(self.inventory, self.inputs)
        code = [own_code().name, *(Bundle("function", files).name for files in self.inputs.functions.values())]
        identities = {
            node.name: node_identity(node, self.name, self._secret_options(node), code, node.source and slurm.job_id())
            for node in self.inventory.nodes
        }
        spec = spec.model_copy(update={"identities": identities, "run_id": uuid.uuid4().hex})
        if not before.launch:
            require_usable_record(run.store, spec)
            if self.origin and self._found_origin:
                return spec.model_copy(update={"origin": origin_at(*self._found_origin, self.origin, spec)})
            return spec
        self._require_same_origin(before.spec)
        require_resumable(self.name, before.spec, spec, before.entered_steps, self.inputs.config)
        carried_over = {
            "run_id": before.spec.run_id or spec.run_id,
            "origin": before.spec.origin,
            "earlier_settings": earlier_settings(before, spec),
            "kept": beating_nodes(run, before, undisturbed_nodes(before, spec, live_nodes(run, before))),
        }
        return spec.model_copy(update=carried_over)

    def _secret_options(self, node: Node) -> dict[str, str]:
        """The variable that brings a sampler node the options that the journal lacks."""
        samples = any(member.node.name == node.name for island in self.inventory.samplers for member in island.members)
        return option_variables(self.inputs.job) if samples else {}

    def _require_same_origin(self, before: Launch) -> None:
        """The same command again resumes the run, as a batch script needs."""
        if not self.origin:
            return
        name, step = parse_origin(self.origin)
        origin = before.origin
        if not origin or origin.run != name or step not in (None, origin.checkpoint.step):
            raise BadInput(f"The run {self.name} exists already, and --from starts a new one. Give --run a new name.")

    def _is_going(self, before: RunState, spec: Launch) -> bool:
        going = bool(spec.kept) and spec.kept == spec.nodes == before.spec.nodes and not before.excluded
        if going:
            self.say(f"The run {self.name} is going already.")
        return going

    def _remember(self, run: Run) -> None:
        run.mark_latest()
        LastLaunch(store=self.address, run=self.name, inventory=str(self.inventory.path.resolve())).save()

    async def _check(self, preflight: Preflight, run: Run, before: RunState) -> None:
        async def clear(report: NodeReport, remote: Remote) -> None:
            with contextlib.suppress(YetoError):  # the inspection meets the same fault, and reports it
                await sweep(remote, run, before.launch_number)

        for name, remote in preflight.remotes.items():
            remote.run_label = run_label(run, name)
        if before.end:  # what a killed supervisor left would count as someone else's
            await preflight.on_each(clear)
        await preflight.check_all(self.inputs, may_be_busy=set() if before.end else set(before.agents))
        if self.tries_kernels and preflight.passed:
            await island_checks.try_kernels(preflight)
            if self.inputs.job.trainer.backend == "megatron" and preflight.passed:
                await island_checks.compare_megatron(preflight, self.inputs.job.trainer)
        self.show(preflight)
        preflight.require_passed()
        require_trainable(self.inputs.job, self.inputs.config or {}, self.inventory)
        require_images_supported(self.inputs)
        spec = plan_launch(self.inventory, self.inputs)
        notes = [*model_check_notes(self.inputs.model_check, self.inventory), *role_notes(self.inventory)]
        for note in [*notes, *quantization_notes(spec)]:
            self.say(note)

    def _upload_data(self, run: Run, before: RunState) -> None:
        data = self.inputs.data
        data.images.upload(run, verifies=before.end is not None and before.end.state == "failed")
        for rows in filter(None, (data.rows, data.held_out)):
            rows.upload(run)

    def _is_overtaken(self, before: RunState, now: RunState) -> bool:
        """Whether another launch of this job was faster. Raises if that has another job, or if the run was stopped."""
        if now.launch_number != before.launch_number:
            if now.spec.job != plan_launch(self.inventory, self.inputs).job:
                raise YetoError(
                    f"Another launch of {self.name} was faster, with another job, and this one was not applied. "
                    "Launch again to change that run, or give --run a new name."
                )
            self.say(f"Another launch of {self.name} was faster.")
            return True
        if now.stops != before.stops and not before.stopping:
            raise YetoError(
                f"The run {self.name} was stopped while this launch checked the nodes. Nothing was started."
            )
        return False

    async def _start(self, journal: Journal, before: RunState) -> None:
        """Check the nodes, upload the rows, append the launch, and start the node agents."""
        run = journal.run
        async with open_pool(self.inventory.nodes, self.inventory.ssh_config) as remotes:
            preflight = Preflight(self.inventory, remotes, self.address, self.say)
            try:
                await self._check(preflight, run, before)
            except YetoError:
                if self._is_overtaken(before, journal.refresh()):  # its processes are what made the cards busy
                    return
                raise
            await asyncio.to_thread(self._upload_data, run, before)

            now = journal.refresh()
            if self._is_overtaken(before, now):
                return
            spec = self._spec(run, now)
            if self._is_going(now, spec):
                return
            facts = preflight.facts
            addresses = {node: (facts[node].address, facts[node].free_port) for node in spec.trainer.cards}
            versions = {name: report.seen.versions for name, report in preflight.reports.items()}
            cost = cost_so_far(run, now, read_heartbeats(run, now)) if now.launch else 0
            spec = spec.model_copy(update={"addresses": addresses, "versions": versions, "earlier_cost": cost})

            decided: list[Launch] = []

            def decide(state: RunState) -> Launch | None:
                if self._is_overtaken(before, state):
                    return None
                # The old trainer may have appended a step under its own settings just now.
                settings = earlier_settings(state, spec) if state.launch else []
                decided.append(spec.model_copy(update={"earlier_settings": settings}))
                return decided[-1]

            state = journal.append(decide)
            if not decided or state.launch is not decided[-1]:
                return
            if now.launch and not spec.kept:
                self.say(f"Resuming the run {self.name} after step {now.trained_steps}.")
            self._remember(run)
            preflight.refresh_keys()
            await self._start_or_undo(preflight, journal, state, sweep_first=bool(now.launch and not before.end))

    async def _start_or_undo(
        self, preflight: Preflight, journal: Journal, state: RunState, *, sweep_first: bool
    ) -> None:
        """Start the new node agents. If any fails, clear them all away, and end the run unless others are at work."""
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
            await preflight.on_each(lambda _, remote: sweep(remote, journal.run, state.launch_number), new)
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
                await sweep(remote, run, number - 1)
            assignment = Assignment(
                run=run.name,
                launch=number,
                node=name,
                store=access.address,
                workers=workers[name],
                functions=report.functions,
                cards=card_watch(report.node, state.spec, report.granted_devices),
                hold_s=state.spec.job.faults.hold_s,
                folders=report.folders,
            )
            await start_agent(
                remote, run, folders[name], assignment, access.variables | self._secret_options(report.node)
            )

        async def explain(report: NodeReport, remote: Remote) -> None:
            log = await remote.call("read_log", {"folder": folders[report.node.name]})
            raise YetoError(f"Its agent sent no heartbeat. Its log ends:\n{last_lines(log, 8) or '(nothing)'}")

        write_inspection(run, _inspection(preflight, workers))
        await preflight.on_each(start, nodes)
        if preflight.passed:
            silent = await silent_nodes(run, dict.fromkeys(nodes, number), _FIRST_HEARTBEAT_S, exited=False)
            await preflight.on_each(explain, silent)
        preflight.require_passed()
