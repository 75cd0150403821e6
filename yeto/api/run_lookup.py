"""From the arguments that name a store and a run to the run's journal."""

from pathlib import Path

from yeto.config.inventory import load_inventory
from yeto.config.nodes import Inventory
from yeto.config.store_address import StoreAddress, parse_store_url
from yeto.errors import BadInput
from yeto.exchange.journal.journal import Journal
from yeto.exchange.run import find_run
from yeto.pool.home import LastLaunch
from yeto.store.base import Store
from yeto.store.factory import environment_names_endpoint, open_store


def store_address(url: str | None, inventory: Inventory | None) -> StoreAddress:
    """The store that `url` names, or else the inventory's, or else the last launch's."""
    last_launch = LastLaunch.load()
    inventory_store = inventory.store if inventory else None
    last_store = last_launch.store if last_launch else None
    if url:
        return _with_known_access(parse_store_url(url), inventory_store, last_store)
    if inventory and not inventory_store:
        raise BadInput(f"{inventory.path}: names no store. Add `store: URL`, or give --store.")
    address = inventory_store or last_store
    if not address:
        raise BadInput("This machine has launched no run. Give --store or --node-inventory.")
    return address


def _with_known_access(
    named: StoreAddress, inventory_store: StoreAddress | None, last_store: StoreAddress | None
) -> StoreAddress:
    """A URL has no room for an endpoint or keys, so it takes the inventory's, or the last launch's in that bucket."""
    if inventory_store and inventory_store.scheme == named.scheme:
        return named.reached_by(inventory_store)
    is_same_bucket = last_store and last_store.url.split("/")[:3] == named.url.split("/")[:3]
    if is_same_bucket and not environment_names_endpoint(named):
        return named.reached_by(last_store)
    return named


def open_named_store(url: str | None, inventory_file: str | Path | None) -> Store:
    inventory = load_inventory(Path(inventory_file), needed_roles=(), needs_sizes=False) if inventory_file else None
    return open_store(store_address(url, inventory))


def open_journal(run: str | None, url: str | None, inventory_file: str | Path | None) -> Journal:
    return Journal(find_run(open_named_store(url, inventory_file), run), passes_damage=True)
