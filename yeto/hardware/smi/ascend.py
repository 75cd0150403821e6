"""npu-smi's device table and its id map."""

import re
from dataclasses import replace

from yeto.hardware.smi.reading import CardReading, card_name, cells

_USED_OF_TOTAL = re.compile(r"(\d{1,9})\s*/\s*(\d{1,9})")
_FIRST_ROW = re.compile(r"(\d{1,9})\s+(.*[^\d\s].*|\d{3})")
_BUS_ID = re.compile(r"[0-9A-Fa-f]+:[0-9A-Fa-f]+:[0-9A-Fa-f.]+|N/?A")


def read_ascend_table(lines: list[str]) -> list[CardReading]:
    """Each device takes two rows: id, name and health; then chip, bus and memory. Rules between them mean nothing."""
    cards: list[CardReading] = []
    has_physical_ids = False
    for row in map(cells, lines):
        text = " ".join(row).lower()
        if "process id" in text:
            break
        has_physical_ids |= "phy-id" in text
        if len(row) < 3:
            continue
        label = " ".join(row[:-2]).strip()
        middle = row[-2]
        first = _FIRST_ROW.fullmatch(label)
        if first and not _BUS_ID.fullmatch(middle):
            cards.append(CardReading(len(cards), card_name(first[2]), health=middle, npu_id=int(first[1])))
        elif cards:
            ids = [int(word) for word in re.findall(r"\d{1,9}", label)]
            # Earlier pairs are huge pages and DDR.
            pairs = _USED_OF_TOTAL.findall(row[-1])
            cards[-1] = replace(
                cards[-1],
                memory_used_mib=int(pairs[-1][0]) if pairs else None,
                memory_total_mib=int(pairs[-1][1]) if pairs else None,
                chip_id=ids[0] if ids else 0,
                phy_id=ids[1] if has_physical_ids and len(ids) > 1 else None,
            )
    return cards


def read_ascend_map(lines: list[str]) -> list[CardReading]:
    """`npu-smi info -m`. A management chip has `-` for its logic id, and is no device."""
    columns: list[str] = []
    cards = []
    for line in lines:
        if "npu id" in line.lower() and "chip id" in line.lower():
            columns = re.findall(r"npu id|slot id|chip id|logic id|phy-id|name", line.lower())
        elif columns:
            row = dict(zip(columns, line.split(None, len(columns) - 1), strict=False))
            number = {key: int(value) for key, value in row.items() if re.fullmatch(r"[0-9]{1,9}", value)}
            index = number.get("logic id" if "logic id" in columns else "npu id")  # a 950 prints no logic id
            if index is not None and row.get("name", "").lower() != "mcu":
                npu = number.get("npu id")
                chip = number.get("chip id")
                physical = number.get("phy-id")
                cards.append(CardReading(index, row.get("name"), npu_id=npu, chip_id=chip, phy_id=physical))
    return cards


def with_logic_ids(table: list[CardReading], id_map: list[CardReading]) -> list[CardReading]:
    """Number the table's devices as the map does. A map that lists other devices is the host's, not a container's."""
    logic = {(card.npu_id, card.chip_id or 0): card.index for card in id_map}
    if logic.keys() != {(card.npu_id, card.chip_id or 0) for card in table}:
        return table
    # The runtime counts the devices that it sees from 0, in the order of their logic ids.
    ordered = sorted(table, key=lambda card: logic[card.npu_id, card.chip_id or 0])
    return [replace(card, index=index) for index, card in enumerate(ordered)]
