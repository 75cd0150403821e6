"""How a node reaches the store, and the secrets that it is given."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from yeto.config.nodes import Node
from yeto.config.store_address import StoreAddress
from yeto.pool.preflight.inspection import NodeInfo
from yeto.store.credentials import (
    KEY_VARIABLES,
    PROFILE_SETTINGS,
    PROFILE_VARIABLE,
    Credentials,
    environment_keys,
    load_keys,
)
from yeto.store.factory import IMPLEMENTATION_VARIABLE, implementation, with_environment

_FORWARDED = (
    IMPLEMENTATION_VARIABLE,
    "YETO_RL_STORE_PART_MB",
    "YETO_RL_STORE_PART_CONCURRENCY",
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "MODELSCOPE_API_TOKEN",
    "MODELSCOPE_ENDPOINT",
)


@dataclass(frozen=True)
class Access:
    address: StoreAddress
    variables: dict[str, str] = dataclasses.field(repr=False)
    """The keys. They travel on stdin, and rest in an owner-only file until the node agent has started."""
    expiry_warning: str | None = None


def address_for(node: Node, address: StoreAddress, inventory: Path) -> StoreAddress:
    return with_environment(
        address.reached_by(node.store).relative_to(inventory) if address.scheme != "file" else address
    )


def node_access(
    node: Node, info: NodeInfo, address: StoreAddress, load: Callable[[str, StoreAddress], Credentials] = load_keys
) -> Access:
    """A node that has a source of keys of its own uses that, so that they can be renewed there."""
    variables = {name: os.environ[name] for name in _FORWARDED if os.environ.get(name)}
    if not address.instance_role:
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
    has_own_source = address.credentials_command or address.instance_role or address.credentials_file in info.present
    if address.scheme == "file" or has_own_source:
        return Access(address, variables)

    kind = implementation(address)
    keys = load(kind, address)
    values = (keys.access_key_id, keys.secret_access_key, keys.session_token or "")
    variables |= dict(zip(KEY_VARIABLES[kind][0], values, strict=True))
    if not address.credentials_file and not environment_keys(kind):
        profile = {setting: os.environ[name] for setting, name in PROFILE_SETTINGS.items() if os.environ.get(name)}
        variables[PROFILE_VARIABLE] = json.dumps(profile)
    return Access(address.model_copy(update={"credentials_file": None}), variables, _expiry_warning(keys))


def _expiry_warning(keys: Credentials) -> str | None:
    if not keys.session_token and not keys.expires:
        return None
    when = f"expire in {(keys.expires - time.time()) / 60:.0f} minutes" if keys.expires else "are temporary"
    return (
        f"The store's keys {when}. A launcher that follows the run hands on any that it renews. "
        "Otherwise the run waits for new ones, unless you give the store a `credentials_command`."
    )


def has_launchers_keys(variables: Mapping[str, str]) -> bool:
    return any(names[0][0] in variables for names in KEY_VARIABLES.values())
