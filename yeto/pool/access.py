"""How a node reaches the store, and the secrets that it is given."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from yeto.config.nodes import Node
from yeto.config.store_address import StoreAddress
from yeto.pool.probing import NodeInfo
from yeto.store.credentials import KEY_VARIABLES, load_credentials
from yeto.store.opening import IMPLEMENTATION_VARIABLE, implementation, with_environment

_FORWARDED = (
    IMPLEMENTATION_VARIABLE,
    "YETO_RL_STORE_PART_MB",
    "YETO_RL_STORE_PART_CONCURRENCY",
    "HF_TOKEN",
    "HF_ENDPOINT",
)


@dataclass(frozen=True)
class Access:
    address: StoreAddress
    variables: dict[str, str] = dataclasses.field(repr=False)
    """They hold secrets: they travel on stdin, and rest in an owner-only file until the agent has started."""


def address_for(node: Node, address: StoreAddress, inventory: Path) -> StoreAddress:
    return with_environment(
        address.reached_by(node.store).relative_to(inventory) if address.scheme != "file" else address
    )


def node_access(node: Node, info: NodeInfo, address: StoreAddress) -> Access:
    """A credentials file that the node has too is read there, so that it can be renewed there."""
    variables = {name: os.environ[name] for name in _FORWARDED if os.environ.get(name)}
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    if address.scheme == "file" or address.credentials_file in info.present:
        return Access(address, variables)
    kind = implementation(address)
    keys = dataclasses.astuple(load_credentials(kind, address.credentials_file))
    variables |= {name: value or "" for name, value in zip(KEY_VARIABLES[kind][0], keys, strict=True)}
    return Access(address.model_copy(update={"credentials_file": None}), variables)
