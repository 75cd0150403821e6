"""An inventory from what the nodes report."""

import asyncio
import math
from collections import Counter
from pathlib import Path
from typing import Any

from yeto.config.nodes import Node
from yeto.config.ssh_target import parse_target
from yeto.errors import YetoError
from yeto.hardware.catalog import Catalog, Family
from yeto.hardware.health import card_commands, cards_from
from yeto.hardware.smi import CardReading
from yeto.pool.preflight.inspection import NodeInfo, inspect_node
from yeto.pool.remote import Remote, open_pool

# ppu-smi comes before nvidia-smi, since the PPU's SDK ships one of those too.
_FAMILIES: tuple[Family, ...] = ("ppu", "npu", "cuda")


def _cards(info: NodeInfo) -> tuple[Family, list[CardReading]]:
    for position, family in enumerate(_FAMILIES):
        outputs = info.outputs[2 * position : 2 * position + 2]
        if not outputs[0].get("missing"):
            return family, cards_from(family, outputs)
    return "cpu", []


def _entry(target: str, info: NodeInfo, declared: dict[str, dict[str, Any]]) -> dict[str, Any]:
    family, cards = _cards(info)
    entry: dict[str, Any] = {"name": parse_target(target).host, "ssh": target, "family": family}
    if cards:
        names = {card.model or "unnamed" for card in cards}
        if len(names) > 1:
            raise YetoError(f"It mixes {' and '.join(sorted(names))}. Write its entry by hand, with `split`.")
        name = names.pop()
        memory = min(card.memory_total_mib or 0 for card in cards) / 1024
        known = Catalog().find(name)
        if known is None:
            declared[name] = {"name": name, "family": family, "hbm_gib": math.ceil(memory) or 1}
        entry |= {
            "family": known.family if known else family,
            "card": known.name if known else name,
            "cards": len(cards),
        }
        if memory:
            entry["hbm_gib"] = math.ceil(memory)
    return entry | {"host_memory_gib": max(1, round(info.memory_bytes / 2**30))}


def _assign_roles(entries: list[dict[str, Any]], infos: list[NodeInfo]) -> None:
    """One trainer, by preference a node that could not sample, and the others samplers. A lone node does both."""
    if len(entries) == 1:
        entries[0]["role"] = "both"
        return
    only_trains = [
        at for at, entry in enumerate(entries) if entry["family"] != "cpu" and "vllm" not in infos[at].packages
    ]
    trainers = only_trains if 0 < len(only_trains) < len(entries) else [0]
    for at, entry in enumerate(entries):
        entry["role"] = (
            "trainer" if at in trainers and entry.get("card") == entries[trainers[0]].get("card") else "sampler"
        )


async def discover(targets: list[str], defaults: dict[str, str], ssh_config: Path | None) -> dict[str, Any]:
    """The inventory's content. `defaults` are node keys that the look itself needs, such as `python`."""
    blank = {"family": "cpu", "cards": 1, "host_memory_gib": 1, "role": "sampler", **defaults}
    nodes = [Node.model_validate({**blank, "name": str(at), "ssh": target}) for at, target in enumerate(targets)]
    commands = [command for family in _FAMILIES for command in card_commands(family)]
    declared: dict[str, dict[str, Any]] = {}

    async def look(remote: Remote) -> tuple[dict[str, Any], NodeInfo] | str:
        try:
            info = await inspect_node(remote, commands)
            return _entry(remote.node.ssh, info, declared), info
        except YetoError as error:
            return f"{remote.node.ssh}: {error}"

    async with open_pool(nodes, ssh_config) as remotes:
        results = await asyncio.gather(*map(look, remotes.values()))
    failures = [result for result in results if isinstance(result, str)]
    if failures:
        raise YetoError("\n".join(failures))
    entries, infos = (
        list(column) for column in zip(*(result for result in results if not isinstance(result, str)), strict=True)
    )
    repeats = Counter(entry["name"].lower() for entry in entries)
    for at, entry in enumerate(entries):
        entry["name"] = entry["name"][:56] + (f"-{at}" if repeats[entry["name"].lower()] > 1 else "")
    _assign_roles(entries, infos)
    sections = {"cards": list(declared.values()), "defaults": defaults, "nodes": entries}
    return {key: value for key, value in sections.items() if value}
