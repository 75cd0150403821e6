"""`yeto rl status`, `list`, `logs`, `stop` and `prune`."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from yeto.cli.options import MaybeInventory, RunArgument, StoreOption, open_journal, open_named_store
from yeto.cli.output import JsonOption, figure, print_json, say, show, size, table
from yeto.cli.views import status_text
from yeto.errors import BadInput, YetoError, some, suggestion

app = typer.Typer()


@app.command()
def status(
    run: RunArgument = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the run ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show how a run stands. It reads the store alone.

    Example: yeto rl status --watch
    """
    from yeto.cli.watch import live_text, statuses
    from yeto.report.status import read_status

    journal = open_journal(run, store, node_inventory)
    found = read_status(journal)
    shown = None
    with (
        live_text(on_stderr=False)
        if watch and sys.stdout.isatty() and not as_json
        else contextlib.nullcontext() as draw
    ):
        for found in statuses(journal) if watch else [found]:  # noqa: B020
            if not as_json and (draw or (found.state, found.step) != shown):
                (draw or show)(status_text(found))
                shown = found.state, found.step
    if as_json:
        print_json(found)


@app.command("list")
def list_(store: StoreOption = None, node_inventory: MaybeInventory = None, as_json: JsonOption = False) -> None:
    """List the runs in a store, the newest first.

    Example: yeto rl list --store s3://rl-runs
    """
    from yeto.report.listing import list_runs

    runs = list_runs(open_named_store(store, node_inventory))
    rows = [
        (
            summary.run,
            summary.state,
            f"{summary.step}/{summary.steps}",
            figure(summary.reward),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.launched)),
            summary.model,
        )
        for summary in runs
    ]
    if as_json:
        print_json(runs)
    else:
        show(table(("RUN", "STATE", "STEP", "REWARD", "LAUNCHED", "MODEL"), rows))


@app.command()
def logs(
    run: RunArgument = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    island: Annotated[str | None, typer.Option(metavar="NAME", help="Only this island's.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the workers' output, from every node.

    Example: yeto rl logs --island trainer --follow
    """
    from yeto.cli.watch import statuses
    from yeto.report.logs import Line, LogReader

    journal = open_journal(run, store, node_inventory)
    if island is not None and island not in (
        known := {*journal.refresh().starts, *(spec.name for spec in journal.state.spec.islands)}
    ):
        raise BadInput(f"The run {journal.run.name} has no island {island!r}. {suggestion(island, sorted(known))}")
    reader = LogReader(journal.run, island)
    lines = list[Line]()

    def take() -> None:
        for line in reader.new_lines():
            if as_json:
                lines.append(line)
            else:
                show(f"[{line.island}@{line.node}] {line.text}")

    if follow and not journal.refresh().end:
        for _ in statuses(journal):
            take()
        time.sleep(4)  # the agents ship their last lines after the end
    take()
    if as_json:
        print_json(lines)


@app.command()
def stop(
    run: RunArgument = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    now: Annotated[bool, typer.Option("--now", help="Save no last checkpoint.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Stop a run, and wait until its processes are gone. Launching it again resumes it.

    Example: yeto rl stop my-run
    """
    import asyncio

    from yeto.config.inventory import load_inventory
    from yeto.pool.home import LastLaunch
    from yeto.pool.stopping import clear_nodes, end_run
    from yeto.report.status import read_status

    journal = open_journal(run, store, node_inventory)
    inventory = load_inventory(node_inventory) if node_inventory else None
    last = LastLaunch.load()
    state = end_run(journal, say, at_once=now)
    if not inventory and last and (last.run, last.store.url) == (journal.run.name, journal.run.store.url):
        with contextlib.suppress(BadInput):
            inventory = load_inventory(Path(last.inventory))
    doubtful = asyncio.run(clear_nodes(journal.run, state, inventory))
    if doubtful:
        fix = (
            "Repeat this once they can be reached."
            if inventory
            else "Repeat this with --node-inventory, to clear them over SSH."
        )
        raise YetoError(
            f"The run {journal.run.name} has ended, but {some(doubtful)} did not confirm that its "
            f"processes are gone. {fix}"
        )
    found = read_status(journal)
    if as_json:
        print_json(found)
    else:
        (show(f"The run {found.run} has {found.state} at step {found.step}, and has left its nodes."))


@app.command()
def prune(
    run: RunArgument = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    everything: Annotated[
        bool, typer.Option("--all", help="The whole run, and not only its outdated releases.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove them. Without this, they are only listed.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List what can be removed of a run from the store, and with --yes remove it.

    Example: yeto rl prune my-run --all --yes
    """
    from yeto.report.pruning import removable, remove

    if everything and run is None:
        raise BadInput("--all removes a whole run, so name it: yeto rl prune RUN --all")
    journal = open_journal(run, store, node_inventory)
    objects = removable(journal, everything=everything)
    total = sum(listed.size for listed in objects)
    if objects and not as_json:
        show(table(("KEY", "SIZE"), ((listed.key, size(listed.size)) for listed in objects)))
    aborted = remove(journal, objects) if yes else 0
    if as_json:
        print_json(
            {"removed": yes, "bytes": total, "keys": [listed.key for listed in objects], "aborted_uploads": aborted}
        )
    else:
        say(f"{'Removed' if yes else 'With --yes, this removes'} {len(objects)} objects, {size(total)}.")
