"""The four forms that nvidia-smi and ppu-smi share: table, key-value, list and CSV."""

import re
from dataclasses import replace

from yeto.hardware.smi.reading import CardReading, card_name, cells

_AMOUNT = re.compile(r"(\d{1,9})(?:\.\d+)?\s*([MG]i?B)?")
_USED_OF_TOTAL = re.compile(r"(\d{1,9})\s*MiB\s*/\s*(\d{1,9})\s*MiB")
_BUS_ID = re.compile(r"[0-9A-Fa-f]+:[0-9A-Fa-f]+:[0-9A-Fa-f]+\.\d")
_FAULT_CELL = re.compile(r"\[?((?:GPU|PPU) requires reset|(?:GPU|PPU) is lost|Unknown Error|ERR!)\]?", re.IGNORECASE)
# Fields in which anything but "none" means that the card should not be used.
_FAULT_FIELD = re.compile(
    r"gpu_recovery_action|ecc\.errors\.uncorrected\.volatile\.(total|dram)|retired_pages\.pending"
    r"|remapped_rows\.(pending|failure)|xid\.correctable\.(ppu_reset|os_reboot|cold_reboot)"
)
_NO_FAULT = re.compile(r"\[.*\]|n/a|no|none|0|", re.IGNORECASE)
_NO_VALUE = re.compile(r"\[.*\]|N/A|ERR!")
_MEASURE = re.compile(r"[\d.]+\s*(%|C|W|MHz)?|P\d+")
# What a query may hold besides the card's name: ids, versions and states.
_OTHER_TEXT = re.compile(
    rf"{_BUS_ID.pattern}|[GP]PU-[0-9a-f-]+|0x[0-9a-f]+|(en|dis)abled|default|yes|no|none|(not )?active", re.IGNORECASE
)
_KEY_VALUE_FIELDS = {
    ("", "product name"): "name",
    ("memory usage", "total"): "memory.total",
    ("memory usage", "used"): "memory.used",
    ("fb memory usage", "total"): "memory.total",
    ("fb memory usage", "used"): "memory.used",
    ("remapped rows", "pending"): "remapped_rows.pending",
    ("remapped rows", "remapping failure occurred"): "remapped_rows.failure",
    ("volatile", "dram uncorrectable"): "ecc.errors.uncorrected.volatile.dram",
    ("", "gpu recovery action"): "gpu_recovery_action",
}


def _mebibytes(cell: str) -> int | None:
    amount = _AMOUNT.fullmatch(cell)
    if not amount:
        return None
    in_gibibytes = (amount[2] or "").startswith("G")
    return int(amount[1]) * (1024 if in_gibibytes else 1)


def _from_fields(position: int, row: dict[str, str]) -> CardReading:
    faults = [match[1] for match in map(_FAULT_CELL.fullmatch, row.values()) if match]
    faults += [
        f"{key}: {cell}" for key, cell in row.items() if _FAULT_FIELD.fullmatch(key) and not _NO_FAULT.fullmatch(cell)
    ]
    name = row.get("name") or row.get("gpu_name") or row.get("ppu_name")
    return CardReading(
        index=int(row["index"]) if re.fullmatch(r"[0-9]{1,9}", row.get("index", "")) else position,
        name=card_name(name),
        memory_total_mib=_mebibytes(row.get("memory.total", "")),
        memory_used_mib=_mebibytes(row.get("memory.used", "")),
        health=faults[0] if faults else None,
    )


def read_table(lines: list[str]) -> list[CardReading]:
    cards: list[CardReading] = []
    for row in map(cells, lines):
        if row and row[0].startswith(("Processes", "MIG devices")):
            break
        if len(row) < 3:
            continue
        first = re.fullmatch(r"(\d{1,9})\s+(.+?)(\s+(On|Off|N/A|TCC|WDDM))?", row[0])
        if first and _BUS_ID.match(row[1]):
            broken = re.fullmatch(r"[1-9]\d*", row[2])
            cards.append(
                CardReading(
                    int(first[1]), card_name(first[2]), health=f"{row[2]} uncorrected ECC errors" if broken else None
                )
            )
        memory = _USED_OF_TOTAL.search(row[1])
        if cards and memory:
            cards[-1] = replace(cards[-1], memory_used_mib=int(memory[1]), memory_total_mib=int(memory[2]))
        if cards and "ERR!" in " ".join(row):
            cards[-1] = replace(cards[-1], health="ERR!")
    return cards


def read_key_values(lines: list[str]) -> list[CardReading]:
    """`-q`: a section for each card, with groups nested by indentation."""
    sections: list[dict[str, str]] = []
    groups: list[tuple[int, str]] = []
    for line in lines:
        if re.fullmatch(rf"\s*[GP]PU {_BUS_ID.pattern}", line):
            sections.append({})
            groups = []
        elif sections:
            indent = len(line) - len(line.lstrip())
            key, colon, value = (part.strip() for part in line.partition(":"))
            groups = [group for group in groups if group[0] < indent]
            if not colon:
                groups.append((indent, key.lower()))
            elif not any("mig" in name.split() for _, name in groups):
                place = (groups[-1][1] if groups else "", key.lower())
                sections[-1].setdefault(_KEY_VALUE_FIELDS.get(place, "/".join(place)), value)
    return [_from_fields(position, section) for position, section in enumerate(sections)]


def read_list(lines: list[str]) -> list[CardReading]:
    matches = (re.fullmatch(r"\s*[GP]PU (\d{1,9}): (.+?) \(UUID.*", line) for line in lines)
    return [CardReading(int(match[1]), card_name(match[2])) for match in matches if match]


def read_csv(lines: list[str], fields: list[str] | None) -> list[CardReading]:
    cards: list[CardReading] = []
    for line in lines:
        row = [cell.strip() for cell in line.split(",")]
        header = [re.sub(r"\s*\[.*\]$", "", cell) for cell in row]
        if all(re.fullmatch(r"[a-z][\w.]*", name) for name in header) and (len(row) > 1 or row[0] == "name"):
            if "pid" in header or not {"index", "name", "gpu_name", "memory.total", "memory.used"} & set(header):
                return []
            fields = header
            continue
        names = fields or _guess_fields(row)
        if names and len(names) == len(row):
            cards.append(_from_fields(len(cards), dict(zip(names, row, strict=True))))
    return cards


def _guess_fields(row: list[str]) -> list[str] | None:
    """Columns of a row without a header, in any order: an index, a name, and two neighbouring amounts of memory."""
    if len(row) < 2:
        return None
    is_value = [any(form.fullmatch(cell) for form in (_AMOUNT, _NO_VALUE, _MEASURE, _FAULT_CELL)) for cell in row]
    names = [f"column {position}" for position in range(len(row))]
    texts = [at for at, cell in enumerate(row) if not is_value[at] and not _OTHER_TEXT.fullmatch(cell)]
    has_index = row[0].isdecimal() and int(row[0]) < 256
    if not any(is_value):
        return None
    if not texts and not any(map(_FAULT_CELL.fullmatch, row)):
        return names
    if texts:
        names[texts[0]] = "name"
    if has_index:
        names[0] = "index"

    # No card has less than 1 GiB, which tells its memory from a temperature or a minor number.
    amounts = [None if name in ("name", "index") else _mebibytes(cell) for name, cell in zip(names, row, strict=True)]
    first = next((at for at, amount in enumerate(amounts) if (amount or 0) >= 1024), None)
    if first is None:
        return names
    before, size, following = [None, *amounts, None][first : first + 3]
    if following is not None and following > (size or 0):
        names[first : first + 2] = ["memory.used", "memory.total"]
    elif following is not None:
        names[first : first + 2] = ["memory.total", "memory.used"]
    elif before is not None:
        names[first - 1 : first + 1] = ["memory.used", "memory.total"]
    else:
        names[first] = "memory.total"
    return names
