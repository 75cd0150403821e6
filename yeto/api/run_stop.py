"""Stops a run that is named by a command's arguments."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from yeto.api.run_lookup import open_journal
from yeto.config.inventory import load_inventory
from yeto.config.nodes import Inventory
from yeto.errors import BadInput, YetoError, some
from yeto.exchange.nodes.rentals import is_released, note_released
from yeto.exchange.run import Run
from yeto.pool import rentals
from yeto.pool.home import LastLaunch
from yeto.pool.shutdown import clear_nodes, end_run
from yeto.report.status import Status, read_status


def _remembered_inventory(run: Run) -> Inventory | None:
    last = LastLaunch.load()
    if last and last.run == run.name and last.store.url == run.store.url:
        with contextlib.suppress(BadInput):
            return load_inventory(Path(last.inventory), needed_roles=(), needs_sizes=False)
    return None


def stop_run(
    name: str | None, store: str | None, node_inventory: str | Path | None, now: bool, say: Callable[[str], None]
) -> Status:
    journal = open_journal(name, store, node_inventory)
    run = journal.run
    inventory = (
        load_inventory(Path(node_inventory), needed_roles=(), needs_sizes=False)
        if node_inventory
        else _remembered_inventory(run)
    )
    state = end_run(journal, say, at_once=now)
    holds_rented_nodes = state.spec.is_rented and not is_released(run, state.launch_number)
    # A supplied node's processes end with its Slurm job or its rental, and its address may be another's by now.
    supplied = {node["name"] for node in state.spec.inventory if node.get("source")}
    own_nodes = inventory and replace(inventory, nodes=[node for node in inventory.nodes if not node.source])
    doubtful = [node for node in asyncio.run(clear_nodes(run, state, own_nodes)) if node not in supplied]
    if holds_rented_nodes:
        if not inventory or not inventory.release:
            raise YetoError(
                f"The run {run.name} has ended, and its rented nodes are not released. "
                "Repeat this with the --node-inventory that has their `release` command."
            )
        rentals.release(inventory, run.name, say)
        note_released(run, state.launch_number)
    if doubtful:
        fix = "once they can be reached" if inventory else "with --node-inventory, to clear them over SSH"
        raise YetoError(
            f"The run {run.name} has ended, but {some(doubtful)} did not confirm that its processes are gone. "
            f"Repeat this {fix}."
        )
    return read_status(journal)
