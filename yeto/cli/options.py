"""The options that several commands share, and how they lead to a store and a run.

Every command imports its work only when it runs, so that `--help` is quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yeto.errors import BadInput

if TYPE_CHECKING:
    from yeto.config.nodes import Inventory
    from yeto.config.store_address import StoreAddress
    from yeto.exchange.journal import Journal
    from yeto.store.base import Store

InventoryOption = Annotated[
    Path, typer.Option("--node-inventory", metavar="FILE", help="The file that lists the nodes.")
]
MaybeInventory = Annotated[
    Path | None, typer.Option("--node-inventory", metavar="FILE", help="Use this inventory's store.")
]
StoreOption = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="The store. The default is the inventory's, or the last launch's."),
]
JobOption = Annotated[
    Path | None,
    typer.Option("--job", metavar="FILE", help="The default is the inventory's `job:`, or job.yaml beside it."),
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a job key by its dotted path.")
]
RunArgument = Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run's name. The default is the latest.")]


def store_address(url: str | None, inventory: "Inventory | None") -> "StoreAddress":
    """A URL has no room for an endpoint or keys, so it takes those of the inventory or last launch with its bucket."""
    from yeto.config.store_address import parse_store_url
    from yeto.pool.home import LastLaunch

    last = LastLaunch.load()
    known = [address for address in (inventory and inventory.store, last and last.store) if address]
    if url:
        named = parse_store_url(url)
        same_bucket = (address for address in known if address.url.split("/")[:3] == named.url.split("/")[:3])
        same_kind = (
            inventory.store if inventory and inventory.store and inventory.store.scheme == named.scheme else None
        )
        return named.reached_by(same_kind or (None if _environment_names_endpoint() else next(same_bucket, None)))
    if inventory and not inventory.store:
        raise BadInput(f"{inventory.path}: names no store. Add `store: URL`, or give --store.")
    if not known:
        raise BadInput("This machine has launched no run. Give --store or --node-inventory.")
    return known[0]


def _environment_names_endpoint() -> bool:
    import os

    from yeto.store.opening import ENDPOINT_VARIABLES

    return any(os.environ.get(name) for names in ENDPOINT_VARIABLES.values() for name in names)


def open_named_store(url: str | None, inventory_file: Path | None) -> "Store":
    from yeto.config.inventory import load_inventory
    from yeto.store.opening import open_store

    return open_store(store_address(url, load_inventory(inventory_file) if inventory_file else None))


def open_journal(run: str | None, url: str | None, inventory_file: Path | None) -> "Journal":
    from yeto.exchange.journal import Journal
    from yeto.exchange.run import find_run

    return Journal(find_run(open_named_store(url, inventory_file), run))
