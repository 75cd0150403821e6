"""`yeto rl report` and `track`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from yeto.cli.options import MaybeInventory, RunArgument, StoreOption
from yeto.cli.output import JsonOption, print_json, show
from yeto.errors import BadInput

app = typer.Typer()


@app.command()
def report(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="The default is the latest.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The default is report.html, or report.zip.")
    ] = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    as_json: JsonOption = False,
    bundle: Annotated[bool, typer.Option("--bundle", help="Write a zip file for a bug report instead.")] = False,
) -> None:
    """Write one HTML file of charts, faults and answers, which works offline. Several runs overlay.

    Example: yeto rl report first second -o compared.html
    """
    from yeto.api.run_lookup import open_journal
    from yeto.config.inventory import load_inventory
    from yeto.report.bundle import write_bundle
    from yeto.report.page import render_page

    names: list[str | None] = [*dict.fromkeys(runs)] if runs else [None]
    journals = [open_journal(name, store, node_inventory) for name in names]
    output = output or Path("report.zip" if bundle else "report.html")
    if bundle:
        write_bundle(
            journals,
            output,
            load_inventory(node_inventory, needed_roles=(), needs_sizes=False) if node_inventory else None,
        )
    else:
        output.write_text(render_page(journals), encoding="utf-8")
    if as_json:
        print_json({"path": output, "runs": [journal.run.name for journal in journals]})
    else:
        show(f"Wrote {output}.")


@app.command()
def track(
    run: RunArgument = None,
    tensorboard: Annotated[Path | None, typer.Option(metavar="DIR", help="Write TensorBoard's events there.")] = None,
    wandb: Annotated[str | None, typer.Option(metavar="PROJECT", help="Log to this Weights & Biases project.")] = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
) -> None:
    """Copy a run's metrics to TensorBoard or Weights & Biases, until the run ends.

    Example: yeto rl track --tensorboard logs/
    """
    from yeto.api.run_lookup import open_journal
    from yeto.cli.watch import statuses
    from yeto.report import trackers

    if not tensorboard and not wandb:
        raise BadInput("Give --tensorboard DIR, --wandb PROJECT, or both.")
    journal = open_journal(run, store, node_inventory)
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(trackers.tensorboard(tensorboard, journal))] if tensorboard else []
        if wandb:
            sinks.append(stack.enter_context(trackers.weights_and_biases(wandb, journal)))
        copier = trackers.Copier(journal, sinks)
        for _ in statuses(journal):
            copier.copy_news()
    show(f"Copied {copier.steps} steps of {journal.run.name}.")
