"""What an inspection must show for a node to be as its inventory says. Pure functions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from yeto.config.nodes import Island, Node
from yeto.errors import some
from yeto.hardware.catalog import Catalog
from yeto.hardware.health import cards_from, is_faulty
from yeto.hardware.smi import CardReading, CardToolError
from yeto.hardware.versions import ascend_mismatches, series
from yeto.pool.own_transformers import LOWEST
from yeto.pool.probing import NodeInfo
from yeto.store.guarantees import MAX_CLOCK_SKEW_S

MEMORY_TOLERANCE = 0.9
"""Cards report up to 7% less than their nominal size, and hosts a few percent."""
MIN_FREE_GIB = 2
BUSY_MIB = {"npu": 4096, "cuda": 1024, "ppu": 1024}
"""An idle Ascend card already uses about 3,400 MiB. Another tenant's process may not be listed, so memory decides."""
_NOTABLE_SKEW_S = 30


@dataclass
class NodeReport:
    node: Node
    info: NodeInfo | None = None
    cards: list[CardReading] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    folders: dict[str, str] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)
    """The name there of each reward and tool that was shipped."""
    trainer_packages: str | None = None
    """The folder of the transformers that was shipped for its trainer."""
    kernels: dict[str, str] = field(default_factory=dict)
    """The call that its trainer would take for each operation, if they have been tried."""

    @property
    def seen(self) -> NodeInfo:
        assert self.info is not None
        return self.info

    @property
    def used_cards(self) -> list[CardReading]:
        used = {index for share in self.node.shares for index in share.cards}
        return [card for card in self.cards if card.index in used]


def check_node(report: NodeReport, catalog: Catalog, *, may_be_busy: bool = False) -> None:
    node = report.node
    info = report.seen
    if node.family != "cpu":
        try:
            report.cards = cards_from(node.family, info.outputs)
            report.problems += _card_problems(report, catalog, may_be_busy)
        except CardToolError as error:
            report.problems.append(str(error))
    report.problems += _host_problems(node, info)
    report.problems += _software_problems(node, info)
    if node.family == "npu" and "vllm-ascend" in info.versions and "vllm" in _needed_packages(node):
        for fatal, message in ascend_mismatches(info.versions):
            if fatal:
                report.problems.append(message)
            else:
                report.warnings.append(message)
    report.warnings += [
        f"Card {card.index} reports Warning." for card in report.used_cards if (card.health or "").lower() == "warning"
    ]
    if _NOTABLE_SKEW_S < abs(info.clock_offset) <= MAX_CLOCK_SKEW_S:
        report.warnings.append(f"Its clock is {info.clock_offset:+.0f} s from this machine's.")


def _card_problems(report: NodeReport, catalog: Catalog, may_be_busy: bool) -> Iterator[str]:
    node = report.node
    used = report.used_cards
    if len(report.cards) != node.cards:
        fix = "Check the cards, or correct `cards`."
        if len(report.cards) > node.cards:
            fix = "Correct `cards`, and use `split` to take only some."
        yield f"It has {len(report.cards)} cards, and the inventory says {node.cards}. {fix}"
    for name in dict.fromkeys(card.model or "an unnamed card" for card in used):
        known = catalog.find(name)
        if known is None:
            yield (
                f"It has {name}, which is no known card, and the inventory says {node.card}. "
                "Declare it under `cards:`, with that name."
            )
        elif known.name != node.card:
            yield (
                f"It has {name}, and the inventory says {node.card}. Write `family: {known.family}` and `card: "
                f"{known.name}`."
            )
    small = [
        card
        for card in used
        if card.memory_total_mib and card.memory_total_mib < (node.hbm_gib or 0) * 1024 * MEMORY_TOLERANCE
    ]
    if small:
        yield (
            f"Card {some(card.index for card in small)} has {small[0].memory_total_mib} MiB, and the inventory "
            f"says {node.hbm_gib:g} GiB. Correct `hbm_gib`."
        )
    for card in used:
        if is_faulty(card):
            yield f"Card {card.index} is unhealthy: {card.health}. Reset it, or leave it out with `split`."
    busy = [
        f"{card.index} ({card.memory_used_mib} MiB)"
        for card in used
        if (card.memory_used_mib or 0) > BUSY_MIB[node.family]
    ]
    if busy and not may_be_busy:
        yield f"Card {some(busy, 16)} is busy: someone else holds its memory. Free it, or leave it out with `split`."


def _host_problems(node: Node, info: NodeInfo) -> Iterator[str]:
    if info.system != "Linux":
        yield f"It runs {info.system}, and a node must run Linux."
    memory = info.memory_bytes / 2**30
    if memory < node.host_memory_gib * MEMORY_TOLERANCE:
        yield (
            f"It has {memory:.0f} GiB of host memory, and the inventory says {node.host_memory_gib:g}. "
            "Correct `host_memory_gib`."
        )
    if not info.writable or ":" in info.work_dir:
        yield f"Its work folder {info.work_dir} cannot be written, or has a `:` in its path. Correct `work_dir`."
    elif info.free_bytes < MIN_FREE_GIB << 30:
        yield (
            f"{info.work_dir} has {info.free_bytes / 2**30:.1f} GiB of free disk, under {MIN_FREE_GIB}. "
            "Free some, or change `work_dir`."
        )
    if node.interface and node.interface not in info.interfaces:
        yield f"It has no interface {node.interface}, only {some(info.interfaces, 10)}. Correct `interface`."
    if abs(info.clock_offset) > MAX_CLOCK_SKEW_S:
        yield (
            f"Its clock is {info.clock_offset:+.0f} s from this machine's, and a bucket would refuse it. Set the clock."
        )


def executables(node: Node) -> list[str]:
    engines = [node.engine_of(share) for share in node.shares]
    return [engine.executable for engine in engines if engine.executable]


def _needed_packages(node: Node) -> dict[str, tuple[int, ...]]:
    """With their lowest versions. An engine that is named by its executable has an environment of its own."""
    floors: dict[str, tuple[int, ...]] = {}
    for share in node.shares:
        if node.engine_of(share).executable:
            continue
        torch = (2, 8) if node.family == "cpu" else (2, 6)  # FSDP2 came to the CPU later
        floors |= {"torch": torch} | ({"torch-npu": (0,)} if node.family == "npu" else {})
        if share.role == "trainer":  # it gets transformers from the launcher if need be
            continue
        if node.family == "cpu":
            floors["transformers"] = LOWEST
        else:
            floors |= {"vllm": (0, 18)} | ({"vllm-ascend": (0, 18)} if node.family == "npu" else {})
    return floors


def _software_problems(node: Node, info: NodeInfo) -> Iterator[str]:
    fix = "Install yeto's `train` extra" if node.is_local and node.family == "cpu" else "Install it there"
    for name in executables(node):
        if name not in info.present:
            yield f"It has no program {name}. Correct `engine.executable`."
    for name, floor in _needed_packages(node).items():
        version = info.packages.get(name)
        if version is None:
            yield f"Its Python has no {name}. {fix}, or name another interpreter in `python` or `image`."
        elif series(version) < floor:
            yield (
                f"Its {name} is {version}, and yeto needs {'.'.join(map(str, floor))} or later. "
                "Use a newer environment or image."
            )


def check_island(island: Island, reports: Mapping[str, NodeReport]) -> None:
    """Ranks of one group must run the same software."""
    seen = [reports[member.node.name] for member in island.members if reports[member.node.name].info]
    for report in seen[1:]:
        ours = report.seen.versions
        theirs = seen[0].seen.versions
        shipped = {"transformers"} if island.role == "trainer" else set()
        for name in sorted((ours.keys() | theirs.keys()) - shipped):
            if ours.get(name) != theirs.get(name):
                report.problems.append(
                    f"Its {name} is {ours.get(name, 'absent')}, and that of {seen[0].node.name} in the same island is "
                    f"{theirs.get(name, 'absent')}. Give them the same environment or image."
                )
