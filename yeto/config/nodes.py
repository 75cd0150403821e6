"""The inventory as the rest of yeto sees it: complete, and in one spelling."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.config.engine import Engine
from yeto.config.inventory_file import CardShare, NodeEntry, Role
from yeto.config.job import Format
from yeto.config.store_address import StoreAddress
from yeto.hardware.catalog import Catalog, Family


def slug(name: str) -> str:
    """A name as it stands in keys and paths. Any text is a valid name, and different names get different slugs."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        return name
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "x"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: dict.fromkeys(inner, "***") if key == "env" else _masked(inner) for key, inner in value.items()}
    return [_masked(inner) for inner in value] if isinstance(value, list) else value


class Node(NodeEntry):
    name: str
    ssh: str
    family: Family
    cards: int
    host_memory_gib: float

    @property
    def is_local(self) -> bool:
        return self.ssh == "local"

    def without_secrets(self) -> dict[str, Any]:
        """A variable's value may be one, and so may a container's argument."""
        shown: dict[str, Any] = _masked(self.model_dump(mode="json"))
        return shown | {
            "container_args": [re.sub(r"(?s)([A-Z_]{2,}=).*", r"\1***", argument) for argument in self.container_args]
        }

    def engine_of(self, share: CardShare) -> Engine:
        return (share.engine or self.engine or Engine()) if share.role == "sampler" else Engine()

    @property
    def shares(self) -> tuple[CardShare, ...]:
        if self.split:
            return self.split
        assert self.role is not None
        return (CardShare(role=self.role, cards=tuple(range(self.cards)), island=self.island, format=self.format),)


@dataclass(frozen=True)
class Member:
    """One node's part of an island."""

    node: Node
    cards: tuple[int, ...]
    slot: int
    """Its position among the islands on that node."""


@dataclass(frozen=True)
class Island:
    name: str
    role: Role
    format: Format | None
    members: list[Member]
    engine: Engine

    @property
    def working(self) -> list[Member]:
        return [member for member in self.members if not member.node.spare]

    @property
    def runs_vllm(self) -> bool:
        return self.role == "sampler" and (self.family != "cpu" or self.engine.executable is not None)

    @property
    def family(self) -> Family:
        return self.members[0].node.family


@dataclass(frozen=True)
class Inventory:
    path: Path
    nodes: list[Node]
    islands: list[Island]
    catalog: Catalog
    store: StoreAddress | None
    job: Path
    wheelhouse: Path | None
    ssh_config: Path | None

    @property
    def trainer(self) -> Island:
        return next(island for island in self.islands if island.role == "trainer")

    @property
    def samplers(self) -> list[Island]:
        return [island for island in self.islands if island.role == "sampler"]
