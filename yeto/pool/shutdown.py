"""Ending a run, and making sure that it has left its nodes."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from yeto.config.nodes import Inventory
from yeto.errors import YetoError
from yeto.exchange.journal.entries import End
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.state import RunState
from yeto.exchange.nodes.heartbeats import live_nodes
from yeto.exchange.run import Run
from yeto.pool.agents import silent_nodes, sweep
from yeto.pool.remote import Remote, open_pool

ACKNOWLEDGE_S = 8


def end_run(journal: Journal, say: Callable[[str], None], *, at_once: bool) -> RunState:
    """A trainer that is alive gets the job's grace time for a last checkpoint."""
    state = journal.look_for_gaps()
    if state.end:  # said again, so that a launch which is checking its nodes just now does not start
        return journal.append(lambda state: state.end or End(state="stopped"))
    grace = state.spec.job.checkpoint.grace_s
    trainer = set(state.nodes_of(state.spec.trainer.name))
    if not (state.end or at_once) and state.entered_steps and trainer and trainer <= live_nodes(journal.run, state):
        say(f"Saving a last checkpoint, for {grace:g} s at most.")
        deadline = time.monotonic() + grace
        journal.stop()
        while (now := journal.refresh()).stopping and not now.end and time.monotonic() < deadline:
            time.sleep(journal.run.store.poll_seconds)
    return journal.end(End(state="stopped"), state.launch_number)


async def clear_nodes(run: Run, state: RunState, inventory: Inventory | None) -> list[str]:
    """Wait until an ended run has left its nodes, and sweep the silent ones. Returns those still in doubt."""
    silent = await silent_nodes(run, state.agents, ACKNOWLEDGE_S, exited=True)
    nodes = [node for node in inventory.nodes if node.name in silent] if inventory else []
    async with open_pool(nodes, inventory.ssh_config if inventory else None) as remotes:

        async def clear(remote: Remote) -> None:
            with contextlib.suppress(YetoError):
                await sweep(remote, run, state.launch_number)
                silent.remove(remote.node.name)

        await asyncio.gather(*map(clear, remotes.values()))
    return silent
