"""Getting a launch's nodes from Slurm or from the user's commands, minding them, and giving them back."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from yeto.api.launch_stages import PreparedLaunch, launcher_for
from yeto.errors import BadInput, YetoError
from yeto.exchange.journal.journal import Journal
from yeto.exchange.nodes.heartbeats import live_nodes
from yeto.exchange.nodes.rentals import is_released, note_released
from yeto.pool import rentals, slurm
from yeto.pool.key_renewal import handing_on_new_keys
from yeto.pool.preflight.stages import Say


@contextlib.contextmanager
def holding_nodes(prepared: PreparedLaunch, say: Say, *, detach: bool) -> Iterator[PreparedLaunch]:
    """Yields the launch with a machine for each node."""
    inventory = prepared.inventory
    if not inventory.provision:
        if detach and inventory.supplied_by("slurm"):
            raise BadInput(
                "A Slurm job ends with its script, and the launcher minds its time limit. Leave out --detach."
            )
        yield replace(prepared, inventory=slurm.with_allocated_hosts(inventory, say))
        return

    launcher = launcher_for(prepared, say)
    journal, spec = launcher.check_against_store()  # what it refuses costs nothing yet
    if launcher.is_complete(journal.run, journal.state, spec):
        yield prepared
        return
    launch_before = journal.state.launch_number
    try:
        yield replace(prepared, inventory=rentals.provision(inventory, prepared.name, say))
    except BaseException:
        try:
            _release_unless_at_work(prepared, journal, launch_before, say)
        except YetoError as error:  # the first error is the one to end with
            say(f"warning: {error}")
        raise
    _release_unless_at_work(prepared, journal, launch_before, say)


def _release_unless_at_work(prepared: PreparedLaunch, journal: Journal, launch_before: int, say: Say) -> None:
    """A relaunch that fails must not take the nodes from under the run that it was to change."""
    run = journal.run
    with contextlib.suppress(YetoError):  # without the store, the last that was read of it decides
        journal.refresh()
    state = journal.state
    is_held = state.launch is not None and state.end is None
    if is_held and state.launch_number == launch_before:
        is_held = not is_released(run, state.launch_number) and bool(live_nodes(run, state))
    if is_held:
        say(f"The rented nodes stay. `yeto rl stop {run.name}` releases them.")
        return
    rentals.release(prepared.inventory, run.name, say)
    if state.launch:
        note_released(run, state.launch_number)


@contextlib.contextmanager
def minding(journal: Journal, prepared: PreparedLaunch, say: Say) -> Iterator[None]:
    """What a launcher does for its run while it follows it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(handing_on_new_keys(journal, prepared.inventory, prepared.address))
        if prepared.inventory.supplied_by("slurm"):
            stack.enter_context(slurm.stopping_before_time_limit(journal, say))
        yield
