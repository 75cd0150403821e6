"""The inventory as the rest of yeto sees it: complete, and in one spelling."""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from yeto.config.checks import Check
from yeto.config.engine import EngineConfig
from yeto.config.inventory_file import CardShare, NodeEntry, Role
from yeto.config.secrets import MASK, masked_arguments
from yeto.config.sections.types import Format
from yeto.config.store_address import StoreAddress
from yeto.hardware.catalog import Catalog, Family

Source = Literal["slurm", "rented"]


def slug(name: str) -> str:
    """A name as it stands in keys and paths. Any text is a valid name, and different names get different slugs."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        return name
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "x"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _masked(value: Any, key: str = "") -> Any:
    if key == "env":
        return dict.fromkeys(value, MASK)
    if key in ("container_args", "args"):
        return masked_arguments(value)
    if key == "credentials_command":
        return value and MASK
    if isinstance(value, dict):
        return {name: _masked(inner, name) for name, inner in value.items()}
    return [_masked(inner) for inner in value] if isinstance(value, list) else value


class Node(NodeEntry):
    name: str
    ssh: str
    family: Family
    cards: int
    host_memory_gib: float
    source: Source | None = None
    """Who supplies the machine. Until that is done, `ssh` is this word in braces."""

    @property
    def is_local(self) -> bool:
        return self.ssh == "local"

    def without_secrets(self) -> dict[str, Any]:
        """A variable's value may be one, and so may an argument or a command."""
        shown: dict[str, Any] = _masked(self.model_dump(mode="json"))
        return shown

    @property
    def used_cards(self) -> list[int]:
        return sorted({card for share in self.shares for card in share.cards})

    @property
    def passes_some_cards(self) -> bool:
        """An NPU serves only one container, so ours gets no more than it uses."""
        return self.family == "npu" and self.runtime != "host" and len(self.used_cards) < self.cards

    def runtime_index(self, card: int) -> int:
        """A container counts the cards that it was given from 0."""
        return self.used_cards.index(card) if self.passes_some_cards else card

    def engine_of(self, share: CardShare) -> EngineConfig:
        return EngineConfig() if share.role == "trainer" else (share.engine or self.engine or EngineConfig())

    @property
    def shares(self) -> tuple[CardShare, ...]:
        """One for each island on the node, so two for `role: both`."""
        shares = []
        for share in self.written_shares:
            if share.role == "both":
                shares.append(CardShare(role="trainer", cards=share.cards))
                shares.append(share.model_copy(update={"role": "sampler"}))
            else:
                shares.append(share)
        return tuple(shares)

    def with_only(self, roles: Collection[Role]) -> "Node":
        """The node with only its shares of those roles, of which it must have one."""
        if all(share.role in roles for share in self.shares):
            return self
        shares = tuple(share for share in self.shares if share.role in roles)
        return self.model_copy(update={"role": None, "island": None, "format": None, "split": shares})

    @property
    def written_shares(self) -> tuple[CardShare, ...]:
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
    is_guest: bool = False
    """Whether it is a judge on another island's cards, where it stays all the time."""
    lent_gib: float = 0
    """The memory that such a guest holds on each of this member's cards."""

    @property
    def card_gib(self) -> float:
        """The memory that it may fill on each card. A `cpu` node has the host's."""
        return (self.node.hbm_gib or self.node.host_memory_gib) - self.lent_gib

    @property
    def takes_turns(self) -> bool:
        if self.is_guest:
            return False
        return any(share.role == "both" and self.cards[0] in share.cards for share in self.node.written_shares)


@dataclass(frozen=True)
class Island:
    name: str
    role: Role
    format: Format | None
    members: list[Member]
    engine: EngineConfig

    @property
    def working(self) -> list[Member]:
        return [member for member in self.members if not member.node.spare]

    @property
    def takes_turns(self) -> bool:
        """Whether a trainer and a sampler share any of its cards."""
        return any(member.takes_turns for member in self.members)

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
    provision: str | None = None
    release: str | None = None
    unused: tuple[Island, ...] = ()
    """The islands that `with_only` has left out."""

    def with_nodes_changed(self, change: Callable[[Node], Node]) -> "Inventory":
        nodes = {node.name: change(node) for node in self.nodes}
        islands = [
            replace(island, members=[replace(member, node=nodes[member.node.name]) for member in island.members])
            for island in self.islands
        ]
        return replace(self, nodes=list(nodes.values()), islands=islands)

    def with_only(self, roles: Collection[Role]) -> "Inventory":
        islands = [island for island in self.islands if island.role in roles]
        names = {member.node.name for island in islands for member in island.members}
        nodes = [node for node in self.nodes if node.name in names]
        unused = (*self.unused, *(island for island in self.islands if island.role not in roles))
        smaller = replace(self, nodes=nodes, islands=islands, unused=unused)
        return smaller.with_nodes_changed(lambda node: node.with_only(roles))

    def without_samplers(self) -> "Inventory":
        return self.with_only(["trainer"])

    def with_default_format(self, format: Format | None) -> "Inventory":
        islands = [
            replace(island, format=island.format or format) if island.role == "sampler" else island
            for island in self.islands
        ]
        return replace(self, islands=islands)

    def skipping(self, checks: Sequence[Check]) -> "Inventory":
        return self.with_nodes_changed(
            lambda node: node.model_copy(update={"skip_checks": (*node.skip_checks, *checks)})
        )

    def supplied_by(self, source: Source) -> list[Node]:
        return [node for node in self.nodes if node.source == source]

    def with_hosts(self, hosts: dict[str, str]) -> "Inventory":
        """`hosts` are by the nodes' names."""
        return self.with_nodes_changed(lambda node: node.model_copy(update={"ssh": hosts.get(node.name, node.ssh)}))

    @property
    def trainer(self) -> Island:
        return next(island for island in self.islands if island.role == "trainer")

    @property
    def samplers(self) -> list[Island]:
        return [island for island in self.islands if island.role == "sampler"]

    @property
    def teachers(self) -> list[Island]:
        return self.of_role("teacher")

    def of_role(self, role: str) -> list[Island]:
        return [island for island in self.islands if island.role == role]
