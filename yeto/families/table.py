"""What was learnt from transformers' own class of each architecture, for those who have no torch.

`python -m tools.sweep --write` writes `architectures.json`. Nothing in it is written by hand.
"""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TABLE_FILE = Path(__file__).with_name("architectures.json")


@dataclass(frozen=True)
class Architecture:
    """Tensors are named as a checkpoint has them, from below their layer."""

    defaults: dict[str, Any] = field(default_factory=dict)
    """What the config's class gives each key that yeto reads, if a file leaves it out."""
    aliases: dict[str, str] = field(default_factory=dict)
    """From Llama's or Qwen's name for a key to this architecture's own."""
    head: str = "lm_head.weight"
    feed_forward: list[str] = field(default_factory=list)
    """The linears of dense MLPs and of shared experts."""
    attention: list[str] = field(default_factory=list)
    """Attention's linears, if they are only the queries', keys', values' and output's."""
    experts: dict[str, Any] | None = None
    """The fields of `FamilyLayout` that say how routed experts are stored. None if it has none."""
    norms_queries_and_keys: bool = False
    has_adapter: bool = False
    off: list[str] = field(default_factory=list)
    """The modes that failed its model check."""
    refusal: str | None = None


def read_table(path: Path) -> dict[str, Architecture]:
    entries = json.loads(path.read_text(encoding="utf-8"))["architectures"]
    return {name: Architecture(**entry) for name, entry in entries.items()}


@functools.cache
def architectures() -> dict[str, Architecture]:
    """By `model_type`."""
    return read_table(TABLE_FILE)
