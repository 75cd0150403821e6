"""The commands that show how a node's cards and their links do, and what their output means."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from yeto.hardware.catalog import CARD_TOOL, Family
from yeto.hardware.smi import CardReading, CardToolError, read_cards
from yeto.hardware.smi.ascend import with_logic_ids

# A dead card's memory cells still parse, and its temperature does not.
_BASICS = "index,name,memory.total,memory.used,temperature.{}"
_HEALTH = {
    "cuda": "index,ecc.errors.uncorrected.volatile.total,remapped_rows.pending,remapped_rows.failure,"
    "gpu_recovery_action",
    "ppu": "index,ecc.errors.uncorrected.volatile.dram,retired_pages.pending,"
    "remapped_rows.pending,remapped_rows.failure,xid.correctable.ppu_reset,"
    "xid.correctable.os_reboot,xid.correctable.cold_reboot",
}


def card_commands(family: Family) -> list[list[str]]:
    """The list of cards first. The second command adds to it and may fail, as an old driver refuses a new field."""
    if family == "cpu":
        return []
    if family == "npu":
        return [["npu-smi", "info"], ["npu-smi", "info", "-m"]]
    return [_query(family, _BASICS.format("ppu" if family == "ppu" else "gpu")), _query(family, _HEALTH[family])]


def retry_commands(family: Family, outputs: Sequence[dict[str, Any]]) -> list[list[str]]:
    """One unknown field fails a whole query. So after a failure, each health field is asked for by itself."""
    if family not in _HEALTH or outputs[0]["status"] != 0 or not outputs[1]["status"]:
        return []
    return [_query(family, f"index,{field}") for field in _HEALTH[family].split(",")[1:]]


def unread_fields(family: Family, outputs: Sequence[dict[str, Any]]) -> list[str]:
    """Given the results of `card_commands` and then of `retry_commands`."""
    fields = _HEALTH.get(family, "").split(",")[1:]
    return [field for field, output in zip(fields, outputs[2:], strict=False) if output["status"] != 0]


def _query_fields(command: list[str]) -> list[str] | None:
    """The columns that a `--query-...` command asks for. npu-smi has no such option."""
    return command[1].partition("=")[2].split(",") if command[1].startswith("--query") else None


def cards_from(family: Family, outputs: Sequence[dict[str, Any]]) -> list[CardReading]:
    """Read the results of `card_commands`, and of any `retry_commands` after them."""
    tool = CARD_TOOL[family]
    commands = [*card_commands(family), *retry_commands(family, outputs)]
    listing = outputs[0]
    if listing["status"] is None:
        raise CardToolError(f"{listing['output']}. Check the driver, and that `family: {family}` is right.")
    cards = read_cards(tool, listing["output"], _query_fields(commands[0]))
    if listing["status"]:
        raise CardToolError(f"{tool} failed with status {listing['status']}: {listing['output'].strip()[-300:]}")

    for command, details in zip(commands[1:], outputs[1:], strict=False):
        fields = _query_fields(command)
        width = details["output"].strip().partition("\n")[0].count(",") + 1  # a tool may leave out the newest fields
        try:
            detailed = read_cards(tool, details["output"], fields and fields[: max(2, width)])
        except CardToolError:
            continue
        if family == "npu":
            return with_logic_ids(cards, detailed)
        faults = {card.index: card.health for card in detailed}
        cards = [replace(card, health=card.health or faults.get(card.index)) for card in cards]
    return cards


def link_is_unconfirmed(outputs: list[dict[str, Any]]) -> bool:
    """A port that is up shows `Init` after a reset, and wherever no address is set for its own test."""
    return bool(re.search(r":\s*Init\b", outputs[1]["output"], re.IGNORECASE))


def is_faulty(card: CardReading) -> bool:
    return (card.health or "ok").lower() not in ("ok", "warning")


def link_commands(card: CardReading) -> list[list[str]]:
    return [["hccn_tool", "-i", str(card.physical_id), f"-{query}", "-g"] for query in ("link", "net_health", "tls")]


def check_link(card: CardReading, outputs: list[dict[str, Any]]) -> tuple[str | None, str | None]:
    """A problem with an Ascend card's own port, and its TLS switch."""
    if outputs[0].get("missing"):
        return None, None
    link, health, tls = (output["output"].strip() for output in outputs)
    switch = re.search(r"tls switch\s*\[(\d+)", tls, re.IGNORECASE)
    problem = None
    if not re.search(r"link status\s*:\s*UP\b", link, re.IGNORECASE):
        problem = (
            f"The link of card {card.index} is not up. hccn_tool says: {link[-200:]}. Check its cable and switch port."
        )
    elif not re.search(r":\s*Success", health, re.IGNORECASE) and not link_is_unconfirmed(outputs):
        problem = (
            f"The network of card {card.index} is not healthy. hccn_tool says: {health[-200:]}. "
            f"Check its address and gateway: hccn_tool -i {card.physical_id} -ip -g"
        )
    return problem, switch[1] if switch else None


def _query(family: Family, fields: str) -> list[str]:
    kind = "ppu" if family == "ppu" else "gpu"
    return [CARD_TOOL[family], f"--query-{kind}={fields}", "--format=csv,noheader,nounits"]
