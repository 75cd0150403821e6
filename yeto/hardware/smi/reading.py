"""The one record that every card tool's output becomes."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class CardReading:
    index: int
    """The device's number as the runtime counts: on Ascend, the logic id."""
    name: str | None = None
    memory_total_mib: int | None = None
    memory_used_mib: int | None = None
    health: str | None = None
    """npu-smi's own word. The other tools have none, so it is a fault that they show, or None."""
    npu_id: int | None = None
    chip_id: int | None = None
    phy_id: int | None = None

    @property
    def model(self) -> str | None:
        """The name to look up in the catalog. An A3 prints a bare `Ascend910`, and only it has physical ids."""
        bare = (self.name or "").replace(" ", "") == "Ascend910"
        return "910C" if bare and self.phy_id is not None else self.name

    @property
    def physical_id(self) -> int:
        """The N of /dev/davinciN, which hccn_tool takes too."""
        return next(number for number in (self.phy_id, self.npu_id, self.index) if number is not None)


def cells(line: str) -> list[str]:
    """The cells of a framed table's row; none for any other line."""
    row = line.strip()
    if not row.startswith("|") or set(row) <= set("|=+-"):
        return []
    return [cell.strip() for cell in row.strip("|").split("|")]


def card_name(cell: str | None) -> str | None:
    """None where a tool prints an error in its place."""
    name = (cell or "").strip()
    return None if re.fullmatch(r"(?i)|\[.*|ERR!|N/?A|Unknown( Error)?|[GP]PU (is lost|requires reset)", name) else name
