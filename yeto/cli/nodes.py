"""`yeto nodes`."""

from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from yeto.cli.options import InventoryOption, MaybeInventory, SkipCheckOption, StoreOption
from yeto.cli.output import JsonOption, print_json, say, show, table
from yeto.cli.views import preflight_text
from yeto.errors import BadInput, quoted, some

app = typer.Typer(help="Check and describe the nodes.", no_args_is_help=True)
Tool = Enum("Tool", {name: name for name in ("nvidia-smi", "npu-smi", "ppu-smi")})  # type: ignore[misc]


def _described(node: Any) -> dict[str, Any]:
    from yeto.hardware.catalog import TORCH_DEVICE

    return {**node.without_secrets(), "device": TORCH_DEVICE[node.family]}


@app.command()
def check(
    node_inventory: InventoryOption,
    store: StoreOption = None,
    offline: Annotated[bool, typer.Option("--offline", help="Validate the inventory alone.")] = False,
    deep: Annotated[bool, typer.Option("--deep", help="Also run an all-reduce on each island's cards.")] = False,
    as_json: JsonOption = False,
    skip_checks: SkipCheckOption = None,
) -> None:
    """Check that every node is as the inventory says, and ready for a run.

    Example: yeto nodes check --node-inventory nodes.yaml --deep
    """
    from yeto.api.job_files import load_inventory_for_its_job
    from yeto.api.run_lookup import store_address
    from yeto.config.checks import parse_checks

    if offline and deep:
        raise BadInput("--deep uses the nodes, and --offline connects to none. Give one of the two.")
    inventory = load_inventory_for_its_job(node_inventory).skipping(parse_checks(skip_checks or []))
    if offline:
        islands = [
            {"name": island.name, "role": island.role, "nodes": [m.node.name for m in island.members]}
            for island in inventory.islands
        ]
        if as_json:
            print_json({"ok": True, "nodes": [_described(node) for node in inventory.nodes], "islands": islands})
        else:
            show(f"{node_inventory} is valid: {len(inventory.nodes)} nodes in {len(islands)} islands.")
        return
    from yeto.pool.preflight.stages import check_pool

    if not store and not inventory.store:
        say(f"warning: {node_inventory} names no store, so none is checked.")
    preflight = check_pool(
        inventory, store_address(store, inventory) if store or inventory.store else None, say, deep=deep
    )
    if not as_json:
        show(preflight_text(preflight))
        preflight.require_passed()
        return
    nodes = [
        {
            "name": name,
            "ok": not report.problems,
            "problems": report.problems,
            "failed_checks": list(dict.fromkeys(report.failed_checks)),
            "warnings": report.warnings,
            "cards": report.cards,
        }
        | {"versions": report.info.versions if report.info else {}}
        for name, report in preflight.reports.items()
    ]
    print_json(
        {
            "ok": preflight.passed,
            "nodes": nodes,
            "all_reduce_gb_per_s": preflight.bandwidths,
            "shipped_bytes": preflight.shipped_bytes,
        }
    )
    raise typer.Exit(0 if preflight.passed else 1)


@app.command()
def discover(
    targets: Annotated[
        list[str], typer.Argument(metavar="TARGET...", help="[USER@]HOST[:PORT], an SSH alias, or `local`.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file, in place of stdout.")
    ] = None,
    store: Annotated[str | None, typer.Option(metavar="URL", help="The store to name in it.")] = None,
    python: Annotated[str | None, typer.Option(metavar="PATH", help="The nodes' interpreter.")] = None,
    setup: Annotated[str | None, typer.Option(metavar="PATH", help="A script on the nodes to source first.")] = None,
    jump: Annotated[str | None, typer.Option(metavar="TARGET", help="The jump host.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write an inventory from what the nodes report. Check the roles that it proposes.

    Example: yeto nodes discover root@ppu-0 npu-0 --store oss://rl-runs -o nodes.yaml
    """
    import asyncio

    import yaml
    from pydantic import ValidationError

    from yeto.config.store_address import parse_store_url
    from yeto.pool import discovery

    if output and output.exists():
        raise BadInput(f"{output}: exists already. Name a new file.")
    content = {"store": parse_store_url(store).url} if store else {}
    defaults = {key: value for key, value in {"python": python, "setup": setup, "jump": jump}.items() if value}
    try:
        unique = [target for at, target in enumerate(targets) if target == "local" or target not in targets[:at]]
        content |= asyncio.run(discovery.discover(unique, defaults, None))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise BadInput(f"{quoted(error['input'])} {error['msg'].removeprefix('Value error, ')}.") from None
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200)
    if output:
        output.write_text(text, encoding="utf-8")
        say(f"Wrote {output}.")
    if as_json:
        print_json(content)
    elif not output:
        print(text, end="")


@app.command("read-cards")
def read_cards(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What the tool printed.")],
    tool: Annotated[Tool, typer.Option(case_sensitive=False, help="The tool that printed it.")],
    as_json: JsonOption = False,
) -> None:
    """Read a card tool's saved output, as the preflight would.

    Example: yeto nodes read-cards --tool npu-smi npu-smi-info.txt
    """
    from yeto.config.files.text import read_text
    from yeto.hardware import smi
    from yeto.hardware.catalog import Catalog

    try:
        readings = smi.read_cards(tool.value, read_text(file, 4, lenient=True))
    except smi.CardToolError as error:
        raise smi.CardToolError(f"{file}: {error}") from None
    catalog = Catalog()
    cards = []
    for reading in readings:
        known = catalog.find(reading.model or "")
        cards.append({**asdict(reading), "card": known.name if known else None})
    columns = ("index", "name", "card", "memory_total_mib", "memory_used_mib", "health")
    if as_json:
        print_json({"cards": cards})
    else:
        (show(table([name.upper() for name in columns], ([card[name] for name in columns] for card in cards))))


@app.command()
def readmit(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    run: Annotated[str | None, typer.Option(metavar="NAME", help="The default is the latest.")] = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
) -> None:
    """Take a node out of a live run's quarantine.

    Example: yeto nodes readmit npu-3
    """
    from yeto.api.run_lookup import open_journal
    from yeto.exchange.journal.entries import Readmit

    journal = open_journal(run, store, node_inventory)
    excluded = journal.refresh().excluded
    if node not in excluded:
        raise BadInput(
            f"The run {journal.run.name} has not excluded {quoted(node)}. It is without: {some(excluded) or 'no node'}."
        )
    journal.append(lambda state: Readmit(node=node) if node in state.excluded else None)
    show(f"The run {journal.run.name} may use {node} again.")
