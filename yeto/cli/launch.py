"""`yeto rl launch`."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from yeto.cli.options import InventoryOption, JobOption, SetOption, StoreOption, store_address
from yeto.cli.output import JsonOption, print_json, say, show, size
from yeto.errors import BadInput, YetoError, quoted

if TYPE_CHECKING:
    from yeto.config.nodes import Inventory
    from yeto.exchange.run import Run
    from yeto.plan.inputs import Inputs
    from yeto.pool.preflight import Preflight


def launch(
    node_inventory: InventoryOption,
    job: JobOption = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="The run's name. The same name again resumes it.")
    ] = None,
    store: StoreOption = None,
    overrides: SetOption = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once every node's agent is up.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would run, and dial no node or store.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check the nodes, start a run, and follow it to its end.

    Example: yeto rl launch --node-inventory inventories/local.yaml --set steps=4
    """
    from yeto.config.inventory import load_inventory
    from yeto.config.job_file import load_job
    from yeto.config.schema import NAME_RULE, is_name
    from yeto.plan.inputs import read_inputs
    from yeto.pool.home import cache_folder
    from yeto.pool.launching import Launcher, new_run_name
    from yeto.store.opening import with_environment

    if run is not None and not is_name(run):
        raise BadInput(f"--run {quoted(run)}: a run's name {NAME_RULE}.")
    inventory = load_inventory(node_inventory)
    settings = load_job(job or inventory.job, overrides or ())
    address = with_environment(store_address(store, inventory))
    inputs = read_inputs(settings, inventory, cache_folder() / "censuses")
    if dry_run:
        _show_dry_run(_dry_run(inventory, inputs) | {"store": address.model_dump(exclude_none=True)}, as_json)
        return
    name = run or new_run_name()
    say(f"Run {name}: {settings.model} on {_data_text(inputs)}, for {inputs.job.steps} steps. Checking the nodes.")
    started = Launcher(inventory, inputs, address, name, say, _show_preflight).launch()
    _accompany(started, inventory, detach, as_json)


def _data_text(inputs: "Inputs") -> str:
    data = inputs.data
    others = [f"{data.held_out.dataset.rows:,} held out"] if data.held_out else []
    others += [f"{count:,} left out as {reason}" for reason, count in data.left_out.items()]
    return f"{data.rows.dataset.rows:,} prompts" + (f" ({'; '.join(others)})" if others else "")


def _show_preflight(preflight: "Preflight") -> None:
    from yeto.cli.views import preflight_text

    say(preflight_text(preflight))
    if preflight.passed:
        say(
            f"Shipped {size(preflight.shipped_bytes)} of code."
            if preflight.shipped_bytes
            else "Shipped no code: the nodes have it."
        )


def _accompany(run: "Run", inventory: "Inventory", detach: bool, as_json: bool) -> None:
    import asyncio

    from yeto.cli.watch import follow, how_to_go_on
    from yeto.exchange.journal import Journal
    from yeto.pool.stopping import clear_nodes
    from yeto.report.status import read_status

    journal = Journal(run)
    tell = say if as_json else show
    if len({island.format for island in journal.refresh().spec.islands} - {None}) > 1:
        say(
            f"The samplers' formats differ. The trainer follows {journal.state.spec.grid or 'no'} grid, "
            "and `status` has each island's KL."
        )
    try:
        status = read_status(journal) if detach else follow(journal, tell)
    except KeyboardInterrupt:
        say("\n" + how_to_go_on(run))
        raise
    if status.has_ended:
        for node in asyncio.run(clear_nodes(run, journal.state, inventory)):
            say(
                f"warning: {node} did not confirm that the run has left it. "
                f"Once it is back, run `yeto rl stop {run.name}`."
            )
        status = read_status(journal)
    if status.state == "failed":
        raise YetoError(f"The run {run.name} failed. {status.reason}")
    tell(f"The run {run.name} has {status.state} at step {status.step}." if status.has_ended else how_to_go_on(run))
    if as_json:
        print_json(status)


def _dry_run(inventory: "Inventory", inputs: "Inputs") -> dict[str, Any]:
    from yeto.plan.commands import NodeFacts
    from yeto.plan.placement import plan_launch, plan_workers
    from yeto.pool.scripts import container_arguments

    spec = plan_launch(inventory, inputs)
    workers = plan_workers(inventory, inputs, spec, {node.name: NodeFacts() for node in inventory.nodes})
    nodes = [
        {
            "name": node.name,
            "ssh": node.ssh,
            "container": container_arguments(node),
            "own_variables": sorted(node.env),  # their values may be secrets
            "workers": [worker.model_dump() for worker in workers[node.name]],
        }
        for node in inventory.nodes
    ]
    return {
        "job": spec.job.model_dump(mode="json"),
        "prompts": inputs.data.rows.dataset.rows,
        "held_out": spec.held_out.rows if spec.held_out else 0,
        "left_out": dict(inputs.data.left_out),
        "offload": spec.offload,
        "islands": [island.model_dump() for island in spec.islands],
        "grid": spec.grid,
        "price_per_hour": sum(node.price_per_hour or 0 for node in inventory.nodes),
        "deferred": inputs.deferred,
        "nodes": nodes,
    }


def _show_dry_run(plan: dict[str, Any], as_json: bool) -> None:
    import yaml

    if as_json:
        print_json(plan)
        return
    show(
        yaml.safe_dump(
            {key: value for key, value in plan.items() if key != "nodes"}, sort_keys=False, allow_unicode=True
        )
    )
    show("Words in braces are filled in at launch.")
    for node in plan["nodes"]:
        show(f"\n{node['name']} ({node['ssh']})")
        if node["container"]:
            show(f"  in: {' '.join(node['container'])}")
        if node["own_variables"]:
            show(f"  with the inventory's {', '.join(node['own_variables'])}")
        for worker in node["workers"]:
            for label, command in [(worker["island"], worker), *(("engine", engine) for engine in worker["engines"])]:
                words = (word if word[0] + word[-1] == "{}" else shlex.quote(word) for word in command["argv"])
                show(f"  {label}: {' '.join(words)}")
                for name, value in command["env"].items():
                    show(f"      {name}={value}")
