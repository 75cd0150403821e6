"""Hands the store's keys on to a run's nodes, whenever a following launcher gets new ones."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Iterator

from yeto.agent.supervisor import RENEWED_KEYS_FILE
from yeto.config.nodes import Inventory, Node
from yeto.config.store_address import StoreAddress
from yeto.errors import YetoError
from yeto.exchange.journal.journal import Journal
from yeto.pool.access import address_for
from yeto.pool.agents import launch_folder, run_label
from yeto.pool.remote import Remote, open_pool
from yeto.store.credentials import Credentials, KeySource, environment_keys
from yeto.store.factory import implementation

_LOOK_EVERY_S = 10


async def _hand_on(journal: Journal, inventory: Inventory, nodes: list[Node], keys: Credentials) -> list[Node]:
    """Returns the nodes that could not be reached."""
    run = journal.run
    fields = {"access_key_id": keys.access_key_id, "secret_access_key": keys.secret_access_key}
    text = json.dumps(fields | {"session_token": keys.session_token})

    async def is_delivered(remote: Remote) -> bool:
        name = remote.node.name
        remote.run_label = run_label(run, name)
        path = f"{launch_folder('.', run, name, journal.state.agents.get(name, 0))}/{RENEWED_KEYS_FILE}"
        try:
            await remote.call("replace_file", {"path": path, "text": text})
        except YetoError:
            return False
        return True

    async with open_pool(nodes, inventory.ssh_config) as remotes:
        results = await asyncio.gather(*map(is_delivered, remotes.values()))
    return [node for node, delivered in zip(nodes, results, strict=True) if not delivered]


@contextlib.contextmanager
def handing_on_new_keys(journal: Journal, inventory: Inventory, address: StoreAddress) -> Iterator[None]:
    kind = implementation(address)
    is_over = threading.Event()

    def watch() -> None:
        source = KeySource(kind, address)
        handed_on = None
        owed: list[Node] = []
        while not is_over.wait(_LOOK_EVERY_S):
            with contextlib.suppress(YetoError):
                keys = source.current()
                if keys.expires is None and source.renewed(keys):
                    keys = source.current()
                if keys != handed_on:
                    handed_on = keys
                    owed = [node for node in inventory.nodes if _shares_keys(node, inventory, address)]
                if owed:
                    owed = asyncio.run(_hand_on(journal, inventory, owed, keys))

    nodes_renew_alone = address.credentials_command or address.instance_role
    # This process's environment cannot change, so keys from there are never renewed.
    if kind != "file" and not nodes_renew_alone and (address.credentials_file or not environment_keys(kind)):
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _shares_keys(node: Node, inventory: Inventory, address: StoreAddress) -> bool:
    own = address_for(node, address, inventory.path)
    return own.credentials_file == address.credentials_file and not own.credentials_command and not own.instance_role
