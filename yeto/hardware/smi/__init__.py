"""Reads what nvidia-smi, npu-smi and ppu-smi print. The form is told from the text's structure."""

import re

from yeto.errors import YetoError, last_lines
from yeto.hardware.smi.ascend import read_ascend_map, read_ascend_table
from yeto.hardware.smi.gpu import read_csv, read_key_values, read_list, read_table
from yeto.hardware.smi.reading import CardReading

__all__ = ["CardReading", "CardToolError", "read_cards"]

# A tool may print its healthy cards and then one of these, with exit status 0.
_FAULT = re.compile(
    r"^\W*(Unable to determine the device handle|Failed to initialize|dcmi module initialize failed|init HGML error)",
    re.MULTILINE,
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class CardToolError(YetoError):
    """A tool's output holds an error, or no card."""


def read_cards(tool: str, output: str, fields: list[str] | None = None) -> list[CardReading]:
    """The cards in `output`. `fields` names the columns of a CSV query that has no header."""
    lines = [line.rstrip() for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    if _FAULT.search(output):
        cards = []
    elif tool == "npu-smi":
        cards = read_ascend_table(lines) or read_ascend_map(lines)
    else:
        cards = read_table(lines) or read_key_values(lines) or read_list(lines) or read_csv(lines, fields)
    if not cards:
        raise CardToolError(f"{tool} lists no card. It printed:\n{last_lines(output, 8) or '(nothing)'}")
    return cards
