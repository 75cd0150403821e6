"""Rows in verl's schema, or plain prompts with answers, brought to one form."""

import glob
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from yeto.config.job import Prompts
from yeto.config.schema import matching_paths
from yeto.errors import BadInput, quoted, some
from yeto.exchange.prompts import IMAGE_MARK, ImageSpool
from yeto.tasks.files import PROMPT_COLUMNS, read_records
from yeto.tasks.images import BadRow, read_images
from yeto.tasks.messages import Message, read_messages

MAX_DEPTH = 32
RowFields = dict[str, Any]
"""Those of a `Row`."""


def data_files(names: str | Sequence[str]) -> list[Path]:
    """The files that a path, a glob or a list of them names."""
    if isinstance(names, str):
        names = [names]
    files: list[Path] = []
    for name in names:
        if Path(name).exists() or not glob.has_magic(name):
            files.append(Path(name))
            continue
        matches = matching_paths(name)
        if not matches:
            raise BadInput(f"{name}: matches no file. Correct the job; the pattern is relative to the job file.")
        files.extend(map(Path, matches))
    return files


class RowReader:
    def __init__(self, settings: Prompts, spool: ImageSpool) -> None:
        self._system = settings.system
        self._spool = spool
        self._names: dict[str, str] = {ours: theirs.lower() for ours, theirs in settings.columns.items()}
        self._prompt_columns = (self._names["prompt"],) if "prompt" in self._names else PROMPT_COLUMNS

    def read(self, path: Path) -> Iterator[tuple[str, RowFields]]:
        """Each row with its place. One without a `data_source` gets the file's name, without its ending."""
        has_rows = False
        source = path.stem
        for place, record in read_records(path, self._prompt_columns):
            try:
                yield place, self._row(record, source, path)
            except BadRow as cause:
                raise BadInput(f"{place}: {cause}") from None
            has_rows = True
        if not has_rows:
            raise BadInput(f"{path}: has no rows. Add at least one, with a `prompt` and an `answer`.")

    def _row(self, record: Any, source: str, path: Path) -> RowFields:
        if not isinstance(record, dict):
            raise BadRow(f'a row must be an object such as {{"prompt": ..., "answer": ...}}, not {quoted(record)}.')
        names = self._names
        cells = {key.strip().lower(): value for key, value in record.items() if value is not None and value != ""}
        prompt = cells.get(self._prompt_columns[0], cells.get(self._prompt_columns[-1]))
        if prompt is None:
            raise _missing(" or ".join(f"`{name}`" for name in self._prompt_columns), "prompt", record)
        truth = cells.get(names.get("answer", "answer"))
        if "reward_model" in cells and "answer" not in names:
            truth = _mapping(cells, "reward_model").get("ground_truth", truth)
        if truth is None:
            raise _missing(
                f"`{names['answer']}`" if "answer" in names else "`answer` or `reward_model.ground_truth`",
                "answer",
                record,
            )
        messages = _storable(read_messages(prompt))
        if self._system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system})
        source = str(cells.get(names.get("data_source", "data_source"), source))
        row = {"messages": messages, "ground_truth": _storable(truth), "data_source": _storable(source)}
        if "extra_info" in cells:
            row["extra_info"] = _storable(_mapping(cells, "extra_info"))
        images = cells.get(names.get("images", "images"))
        if images:
            row["images"] = [self._spool.add(image) for image in read_images(images, path.parent)]
            _place_images(messages, len(row["images"]))
        return row


def _missing(wanted: str, key: str, record: dict[str, Any]) -> BadRow:
    columns = some(record, 12) or "none"
    return BadRow(
        f"has no {wanted}, or it is empty. The columns found are: {columns}. Name yours in prompts.columns.{key}."
    )


def _place_images(messages: list[Message], count: int) -> None:
    marks = sum(message["content"].count(IMAGE_MARK) for message in messages)
    if not marks:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = IMAGE_MARK * count + first["content"]
    elif marks != count:
        raise BadRow(f"has {count} images, and {marks} `{IMAGE_MARK}` marks in its prompt. Give each image one.")


def _mapping(cells: dict[str, Any], name: str) -> dict[str, Any]:
    value = cells[name]
    try:
        value = json.loads(value) if isinstance(value, str) else value  # a CSV cell can only hold it as text
    except (ValueError, RecursionError):
        value = cells[name]
    if not isinstance(value, dict):
        raise BadRow(f"`{name}` must be an object, not {quoted(value)}.")
    return value


def _storable(value: Any, depth: int = 0) -> Any:
    """Return `value`, or refuse it if JSON cannot hold it."""
    is_broken_text = isinstance(value, str) and not value.isascii() and value.encode(errors="ignore").decode() != value
    if is_broken_text or isinstance(value, bytes):
        raise BadRow(f"holds {quoted(value)}, which is not valid text. Fix or remove it.")
    if isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise BadRow(f"is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            _storable(child, depth + 1)
    return value
