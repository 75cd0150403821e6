"""Everything that is checked before a card is used, on all nodes at once. A stage runs only if no node has failed."""

import asyncio
import functools
import json
import os
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

from yeto.agent.readiness import ReadinessReport, ReadinessRequest
from yeto.config.nodes import Inventory
from yeto.config.store_address import StoreAddress
from yeto.errors import YetoError, last_lines, some
from yeto.exchange.folders import upload_folder
from yeto.hardware.health import card_commands
from yeto.plan.inputs import Inputs
from yeto.plan.placement import plan_launch
from yeto.pool import island_checks
from yeto.pool.access import Access, address_for, node_access
from yeto.pool.bundles import Bundle, own_code
from yeto.pool.checks import NodeReport, check_island, check_node, executables
from yeto.pool.own_transformers import reason_to_ship, shipped_version, transformers_bundle
from yeto.pool.pool_state import PoolState
from yeto.pool.probing import inspect_node
from yeto.pool.remote import Remote, open_pool
from yeto.pool.wheels import IMAGE_REQUIREMENT, MATH_REQUIREMENT, Platform, wheel_bundle
from yeto.quant import hub
from yeto.store.guarantees import require_journal_support, scratch_folder
from yeto.store.opening import WORKER_PATIENCE, open_store
from yeto.tasks.built_in import NEED_MATH_VERIFY

Say = Callable[[str], None]


def _samples(report: NodeReport) -> bool:
    return any(share.role == "sampler" for share in report.node.shares)


def _extras(inputs: Inputs, samples: bool) -> tuple[str, ...]:
    """The packages that only this job needs on a node."""
    extras = []
    if samples and not NEED_MATH_VERIFY.isdisjoint(map(str.lower, inputs.data.trials)):
        extras.append(MATH_REQUIREMENT)
    if inputs.data.first_with_images:
        extras.append(IMAGE_REQUIREMENT)
    return tuple(extras)


class Preflight(PoolState):
    def __init__(self, inventory: Inventory, remotes: dict[str, Remote], store: StoreAddress | None, say: Say) -> None:
        super().__init__(inventory, remotes)
        self.store = store
        self.say = say
        self.addresses = (
            {node.name: address_for(node, store, inventory.path) for node in inventory.nodes} if store else {}
        )
        self.shipped_bytes = 0
        for remote in remotes.values():
            remote.shared_folders = [store.location] if store and store.scheme == "file" else []

    def access(self, name: str) -> Access:
        return node_access(self.reports[name].node, self.reports[name].seen, self.addresses[name])

    async def inspect(self, *, may_be_busy: Set[str] = frozenset()) -> None:
        """Changes nothing on any node. `may_be_busy` are those on which this run itself holds cards."""

        async def look(report: NodeReport, remote: Remote) -> None:
            address = self.addresses.get(report.node.name)
            keys = address.credentials_file if address else None
            report.info = await inspect_node(
                remote, card_commands(report.node.family), [*filter(None, [keys]), *executables(report.node)]
            )
            check_node(report, self.inventory.catalog, may_be_busy=report.node.name in may_be_busy)

        await self.on_each(look)
        for island in self.inventory.islands:
            check_island(island, self.reports)
        if self.passed:
            await island_checks.check_links(self)

    async def deploy(self, inputs: Inputs | None) -> None:
        wheels: dict[Platform, asyncio.Future[Bundle | None]] = {}
        fetching = asyncio.Lock()
        functions = {name: Bundle("function", files) for name, files in inputs.functions.items()} if inputs else {}

        async def fetch(platform: Platform) -> Bundle | None:
            async with fetching:  # two downloads into one folder would collide
                return await asyncio.to_thread(wheel_bundle, platform, self.inventory.wheelhouse)

        async def ship(bundle: Bundle, report: NodeReport, remote: Remote) -> str:
            folder, size = await bundle.ship(remote, report.seen)
            self.shipped_bytes += size
            return folder

        async def equip(report: NodeReport, remote: Remote) -> None:
            platform = Platform.of(report.seen, _extras(inputs, _samples(report)) if inputs else ())
            if platform not in wheels:
                wheels[platform] = asyncio.ensure_future(fetch(platform))
            bundles = [bundle for bundle in (own_code(), await wheels[platform]) if bundle]
            remote.private_folders = [await ship(bundle, report, remote) for bundle in bundles]
            if _samples(report):
                for name, bundle in functions.items():
                    report.functions[name] = f"{await ship(bundle, report, remote)}/{Path(name).name}"

        if self.passed:
            await self.on_each(equip)
        if inputs and inputs.trains:
            await self._ship_transformers(inputs)

    async def _ship_transformers(self, inputs: Inputs) -> None:
        reports = [self.reports[member.node.name] for member in self.inventory.trainer.members]
        if not self.passed or any(report.trainer_packages for report in reports):
            return
        reason = reason_to_ship([report.seen for report in reports], inputs.config)
        if not reason:
            return
        self.say(f"The trainer has {reason}. Shipping transformers {shipped_version()} for it alone.")
        bundle_for = functools.cache(functools.partial(transformers_bundle, wheelhouse=self.inventory.wheelhouse))
        fetching = asyncio.Lock()

        async def ship(report: NodeReport, remote: Remote) -> None:
            async with fetching:
                bundle = await asyncio.to_thread(bundle_for, Platform.of(report.seen))
            if bundle:
                report.trainer_packages, size = await bundle.ship(remote, report.seen)
                self.shipped_bytes += size

        await self.on_each(ship, [report.node.name for report in reports])

    async def check_readiness(self, inputs: Inputs | None) -> None:
        """Run yeto's own checks on the nodes. A folder that a node needs and cannot find is sent through the store."""
        if not self.passed or self.store is None:
            return
        store = open_store(self.store)
        with scratch_folder(store) as scratch:
            witness = f"{scratch}/witness"
            store.put(witness, os.urandom(8))

            async def ask(report: NodeReport, remote: Remote) -> None:
                await self._ask(report, remote, witness, inputs)

            had_config = bool(inputs and inputs.config)
            await self.on_each(ask)
            if not inputs or not self.passed:
                return
            nodes_to_ask_again = set()
            for key in inputs.folders:
                lacking = [name for name in self._model_nodes(inputs) if key not in self.reports[name].folders]
                if lacking:
                    await self._send_through_store(inputs, key, lacking)
                    nodes_to_ask_again.update(lacking)
            if self.passed:
                await self.on_each(ask, nodes_to_ask_again)

            # Where only the nodes have the model, it is known only now which transformers it needs.
            if inputs.trains and not had_config:
                await self._ship_transformers(inputs)
                if self.passed:
                    await self.on_each(ask, self._model_nodes(inputs)[:1])

    def _model_nodes(self, inputs: Inputs) -> list[str]:
        """The nodes that read the model's folder. In a run, samplers get their weights from the trainer."""
        if not inputs.trains:
            return list(self.reports)
        return [member.node.name for member in self.inventory.trainer.members]

    def _job_fields(self, report: NodeReport, inputs: Inputs) -> dict[str, Any]:
        fields: dict[str, Any] = {"trains": inputs.trains}
        if _samples(report):
            fields["trial"] = (inputs.job, report.functions, list(inputs.data.trials.values()))
        model_nodes = self._model_nodes(inputs)
        if report.node.name in model_nodes:
            fields["folders"] = inputs.folders
        if report.node.name in model_nodes and inputs.trains:
            fields["checkpoints"] = inputs.job.checkpoint.store
            is_first = report.node.name == model_nodes[0]
            fields["count_model"] = is_first and bool(inputs.config) and not inputs.parameter_shapes
            fields["trainer_packages"] = report.trainer_packages
            fields["formats"] = plan_launch(self.inventory, inputs).formats if inputs.config else []
        return fields

    async def _ask(self, report: NodeReport, remote: Remote, witness: str, inputs: Inputs | None) -> None:
        access = self.access(report.node.name)
        job_fields = self._job_fields(report, inputs) if inputs else {}
        request = ReadinessRequest(work_dir=report.seen.work_dir, store=access.address, witness=witness, **job_fields)
        arguments = {
            "commands": [["{python}", "-m", "yeto.agent.readiness"]],
            "seconds": 86_400,
            "stdin": request.model_dump_json(),
        }
        [result] = await remote.call("run", arguments, variables=access.variables, seconds=None)
        if result["status"] != 0:
            raise YetoError(f"yeto's code does not run there:\n{last_lines(result['output'], 6)}")
        readiness = ReadinessReport.model_validate(json.loads(result["output"].strip().rpartition("\n")[2]))
        if readiness.problem:
            raise YetoError(readiness.problem)
        report.folders = readiness.folders
        if inputs:
            inputs.config = inputs.config or readiness.config
            inputs.parameter_shapes = inputs.parameter_shapes or readiness.parameter_shapes

    async def _send_through_store(self, inputs: Inputs, key: str, nodes: list[str]) -> None:
        source = inputs.folders[key]
        if source.identity is None:
            for name in nodes:
                self.reports[name].problems.append(
                    f"The {key} {source.name} is neither there nor on this machine. Correct the job, or `mounts`."
                )
            return
        assert self.store is not None
        self.say(f"Sending the {key} to {some(nodes)} through the store.")
        folder = hub.fetch(source.name, source.identity) if source.on_hub else Path(source.name)
        files = upload_folder(open_store(self.store, WORKER_PATIENCE), folder)
        inputs.folders[key] = source.model_copy(update={"files": files})


def check_pool(inventory: Inventory, store: StoreAddress | None, say: Say, *, deep: bool = False) -> Preflight:
    """The preflight on its own, without a job."""

    async def check() -> Preflight:
        async with open_pool(inventory.nodes, inventory.ssh_config) as remotes:
            preflight = Preflight(inventory, remotes, store, say)
            await preflight.inspect()
            if store or deep:
                await preflight.deploy(None)
            await preflight.check_readiness(None)
            if deep and preflight.passed:
                await island_checks.all_reduce(preflight)
            return preflight

    if store:
        require_journal_support(open_store(store))
    return asyncio.run(check())
