"""A tokenizer's special tokens, which text from outside must not be able to spell."""

import functools
import re
from pathlib import Path
from typing import Any

from yeto.exchange.prompts import IMAGE_MARK
from yeto.quant.checkpoint import read_json_object

_ALWAYS = r"<\|\w+\|>|</?tool_(?:response|call)>|<image>"
USUAL_MARKERS = re.compile(_ALWAYS)


def special_tokens(folder: Path) -> list[str]:
    """With the added tokens that look like tags. Some models mark even their turns with those."""
    added: list[dict[str, Any]] = []
    if (folder / "tokenizer.json").exists():
        added += read_json_object(folder / "tokenizer.json").get("added_tokens") or []
    if (folder / "tokenizer_config.json").exists():
        added += (read_json_object(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}).values()
    texts = {
        token["content"] for token in added if token.get("special") or re.fullmatch(r"<\W*\|.*>", token["content"])
    }
    return sorted((text for text in texts if len(text) > 1), key=len, reverse=True)


def markers_of(folder: Path) -> re.Pattern[str]:
    return re.compile("|".join([*map(re.escape, special_tokens(folder)), _ALWAYS]))


def special_pattern(folder: Path) -> re.Pattern[str]:
    """The tokenizer's own alone, apart from the mark of an image."""
    return re.compile("|".join(re.escape(token) for token in special_tokens(folder) if token != IMAGE_MARK) or "(?!)")


def defused(text: str, markers: re.Pattern[str]) -> str:
    """With a space inside each marker. Any other text stays as it is."""
    return _starts_of(markers).sub(r"\1 ", text)


@functools.cache
def _starts_of(markers: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile(f"(?=(?:{markers.pattern}))(.)", re.DOTALL)  # markers may overlap
