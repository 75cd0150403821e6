"""Device families, and the cards that yeto knows by name."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

Family = Literal["cpu", "cuda", "ppu", "npu"]

# The family is the vendor's stack. torch sees a PPU as `cuda`.
TORCH_DEVICE: dict[Family, str] = {"cpu": "cpu", "cuda": "cuda", "ppu": "cuda", "npu": "npu"}
CARD_TOOL: dict[Family, str] = {"cuda": "nvidia-smi", "ppu": "ppu-smi", "npu": "npu-smi"}

_BRANDS = re.compile(r"^(nvidia|geforce|tesla|huawei|ascend|alibaba|thead|zhenwu|ppu|zw)+(?=.)")


@dataclass(frozen=True)
class Card:
    name: str
    family: Family
    hbm_gib: float | None = None
    names: tuple[str, ...] = ()
    tflops: float | None = None
    memory_gb_s: float | None = None
    link_gb_s: float | None = None
    """From one card to the others of its node, in each direction."""
    capability: float | None = None
    """NVIDIA's compute capability."""
    busy_mib: int | None = None
    """The used memory above which someone holds it, where that is not its family's."""


def _bare(name: str) -> str:
    return _BRANDS.sub("", re.sub(r"[\s_-]", "", name.lower()))


@functools.cache
def _built_in() -> tuple[Card, ...]:
    rows = yaml.safe_load(Path(__file__).with_name("cards.yaml").read_text(encoding="utf-8"))
    return tuple(Card(**{**row, "names": tuple(row.get("names", ()))}) for row in rows)


class Catalog:
    """The built-in cards, and those that an inventory declares, which win."""

    def __init__(self, declared: Iterable[Card] = ()) -> None:
        self.cards = (*_built_in(), *declared)
        self._by_spelling = {_bare(name): card for card in self.cards for name in (card.name, *card.names)}

    def find(self, name: str) -> Card | None:
        return self._by_spelling.get(_bare(name))

    def names(self, family: Family | None = None) -> list[str]:
        return [card.name for card in self.cards if family in (None, card.family)]
