"""Sample text for calibration and evaluation."""

import itertools
from pathlib import Path
from typing import Any

from yeto.config.files.text import read_text
from yeto.errors import BadInput
from yeto.tasks.data.files import read_records

MAX_TEXTS = 20_000
_TEXT_COLUMNS = ("text", "prompt", "question", "answer", "messages", "content")


def _text_of(value: Any) -> str:
    if isinstance(value, dict):
        cells = {key.strip().lower(): inner for key, inner in value.items()}
        value = [cells[name] for name in _TEXT_COLUMNS if name in cells]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_of, value)))
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


def read_texts(path: Path) -> list[str]:
    """A text for each row of a data file, or the whole of a plain file as one."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        texts = [_text_of(record) for _, record in itertools.islice(read_records(path), MAX_TEXTS)]
    else:
        texts = [read_text(path, 64).strip()]
    if not any(texts):
        raise BadInput(f"{path}: holds no text. Give plain text, or rows with one of {', '.join(_TEXT_COLUMNS[:5])}.")
    return [text for text in texts if text]
