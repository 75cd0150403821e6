"""Rows in verl's schema, or plain prompts with answers, brought to one form."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yeto.errors import BadInput, quoted, some
from yeto.exchange.prompts import Row
from yeto.tasks.files import PROMPT_COLUMNS, read_records

MAX_DEPTH = 32


class _BadRow(Exception):
    pass


def read_rows(path: Path) -> Iterator[Row]:
    """A row without a `data_source` gets the file's name, without its ending."""
    found = False
    for place, record in read_records(path):
        try:
            yield _row(record, path.stem)
        except _BadRow as cause:
            raise BadInput(f"{place}: {cause}") from None
        found = True
    if not found:
        raise BadInput(f"{path}: has no rows. Add at least one, with a `prompt` and an `answer`.")


def _row(record: Any, source: str) -> Row:
    if not isinstance(record, dict):
        raise _BadRow(f'a row must be an object such as {{"prompt": ..., "answer": ...}}, not {quoted(record)}.')
    cells = {key.strip().lower(): value for key, value in record.items() if value is not None and value != ""}
    columns = f"The columns found are: {some(record, 12) or 'none'}."
    if cells.get("images"):
        raise _BadRow("has `images`, and yeto trains on text only. Remove the rows with images.")
    prompt = next((cells[name] for name in PROMPT_COLUMNS if name in cells), None)
    if prompt is None:
        raise _BadRow(f"has no `prompt` or `question`. {columns}")
    truth = _mapping(cells, "reward_model").get("ground_truth", cells.get("answer"))
    if truth is None:
        raise _BadRow(f"has no `answer` or `reward_model.ground_truth`. {columns}")
    messages, extra_info = _messages(prompt), _mapping(cells, "extra_info")
    _require_json([messages, truth, extra_info], 0)
    return Row(
        messages=messages, ground_truth=truth, data_source=str(cells.get("data_source", source)), extra_info=extra_info
    )


def _mapping(cells: dict[str, Any], name: str) -> dict[str, Any]:
    value = cells.get(name, {})
    try:
        value = json.loads(value) if isinstance(value, str) else value  # a CSV cell can only hold it as text
    except (ValueError, RecursionError):
        value = cells[name]
    if not isinstance(value, dict):
        raise _BadRow(f"`{name}` must be an object, not {quoted(value)}.")
    return value


def _messages(prompt: Any) -> list[dict[str, str]]:
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt and all(isinstance(message, dict) for message in prompt):
        messages = [{key: message.get(key) for key in ("role", "content")} for message in prompt]
        if all(isinstance(value, str) for message in messages for value in message.values()):
            return messages
    raise _BadRow(f"the prompt must be text, or a list of messages with `role` and `content`, not {quoted(prompt)}.")


def _require_json(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _BadRow(f"is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, dict | list | tuple):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_json(inner, depth + 1)
    elif isinstance(value, bytes) or (isinstance(value, str) and not value.isascii() and _has_surrogate(value)):
        raise _BadRow(f"holds {quoted(value)}, which is not valid text. Mend or remove it.")


def _has_surrogate(text: str) -> bool:
    return text.encode(errors="ignore").decode() != text
