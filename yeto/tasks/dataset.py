"""Rows in verl's schema, or plain prompts with answers, brought to one form."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from yeto.config.job import DATASET_PREFIX, Prompts
from yeto.config.schema import matching_paths
from yeto.errors import BadInput, quoted, some
from yeto.exchange.prompts import IMAGE_MARK, ImageSpool
from yeto.tasks.files import PROMPT_COLUMNS, kind_of, read_records
from yeto.tasks.hub_datasets import dataset_files, repository_of
from yeto.tasks.images import BadRow, read_images
from yeto.tasks.messages import Message, parse_cell, read_messages

READER_VERSION = 3
"""Raise it when the same files give other rows."""
MAX_DEPTH = 32
_TOTALS = re.compile(r"(?i)((grand )?totals?|\u5408\u8ba1|\u603b\u8ba1):?")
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
    """`needs_truth` says whether a data source's rows must have an answer, and `plays` if it has an environment.

    Where rows are `conversations` to learn from, the answer becomes their last message. Without `is_scored`, no reward
    reads it.
    """

    def __init__(
        self,
        settings: Prompts,
        spool: ImageSpool,
        needs_truth: Callable[[str], bool] = lambda _: True,
        plays: Callable[[str], object] | None = None,
        *,
        conversations: bool = False,
        is_scored: bool = True,
    ) -> None:
        self._plays = plays
        self._conversations = conversations
        self._is_scored = is_scored
        self._system = settings.system
        self._encoding = settings.encoding
        self._spool = spool
        self._needs_truth = needs_truth
        self._names: dict[str, str] = {ours: theirs.lower() for ours, theirs in settings.columns.items()}
        usual_prompts = ("messages", *PROMPT_COLUMNS) if conversations else PROMPT_COLUMNS
        self._prompt_columns = (self._names["prompt"],) if "prompt" in self._names else usual_prompts
        self._answer_column = self._names.get("answer", "answer")
        usual = ("data_source", "images", "extra_info", "reward_model", "system")
        self._known = {self._answer_column, *(self._names.get(name, name) for name in usual)}
        self.warnings: dict[str, str] = {}
        """What the user should know, each with the place where it was first met."""

    def read_named(self, names: str | Sequence[str], *, held_out: bool) -> Iterator[tuple[str, RowFields]]:
        """Of files, globs and datasets on the hub. A dataset's name is its rows' `data_source`."""
        for name in [names] if isinstance(names, str) else names:
            is_dataset = name.startswith(DATASET_PREFIX)
            for path in dataset_files(name, held_out=held_out) if is_dataset else data_files(name):
                yield from self.read(path, repository_of(name) if is_dataset else None)

    def read_made(self, records: list[dict[str, Any]], source: str, maker: str) -> Iterator[tuple[str, RowFields]]:
        """Those that an environment's library has made. The job's names for columns are not theirs."""
        reader = RowReader(Prompts(system=self._system), self._spool, self._needs_truth, self._plays)
        for number, record in enumerate(records, 1):
            yield f"{maker}: task {number}", reader._placed_row(record, source, Path(), f"{maker}: task {number}")

    def _placed_row(self, record: Any, source: str, path: Path, place: str) -> RowFields:
        try:
            return self._row(record, source, path, place)
        except BadRow as cause:
            raise BadInput(f"{place}: {cause}") from None

    def read(self, path: Path, source: str | None = None) -> Iterator[tuple[str, RowFields]]:
        """Each row with its place. One without a `data_source` gets `source`, or the file's name without its ending."""
        has_rows = False
        source = source or (Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem)
        is_table = kind_of(path) in (".csv", ".tsv", ".xlsx")
        records = read_records(path, self._prompt_columns, self._answer_column, self._encoding, not self._plays)
        for place, record in records:
            row = self._placed_row(record, source, path, place)
            asked = row["messages"][:-1] if self._conversations else row["messages"]
            if is_table and asked and _TOTALS.fullmatch(asked[-1]["content"]):
                self.warnings.setdefault("a row of totals is no prompt, and is left out", place)
                continue
            yield place, row
            has_rows = True
        if not has_rows:
            raise BadInput(f"{path}: has no rows. Add at least one, with a `prompt` and an `answer`.")

    def _row(self, record: Any, source: str, path: Path, place: str) -> RowFields:
        if not isinstance(record, dict):
            raise BadRow(f'a row must be an object such as {{"prompt": ..., "answer": ...}}, not {quoted(record)}.')
        names = self._names
        cells = _cells(record, (*self._prompt_columns, *self._known))
        prompt_column = self._prompt_columns[0]
        if prompt_column not in cells:
            prompt_column = next(filter(cells.__contains__, self._prompt_columns), self._prompt_columns[-1])
        source = str(cells.get(names.get("data_source", "data_source"), source))
        plays = bool(self._plays and self._plays(source))
        if prompt_column not in cells and not plays:
            raise _missing(" or ".join(f"`{name}`" for name in self._prompt_columns), "prompt", record)
        truth = self._truth(cells, record, source, place, plays)
        messages = self._messages(cells[prompt_column], cells, place) if prompt_column in cells else []
        if self._conversations:
            messages = self._with_answer(messages, truth, record)
            truth = None
        row = {"messages": messages, "ground_truth": _storable(truth), "data_source": _storable(source)}

        has_others = len(cells) > (prompt_column in cells) + (self._answer_column in cells)
        others = self._other_columns(record, prompt_column, place) if has_others else {}
        if plays:
            others |= self._as_written(record, prompt_column, row)
        if others or "extra_info" in cells:
            row["extra_info"] = others | (_storable(_mapping(cells, "extra_info")) if "extra_info" in cells else {})
        if self._conversations:
            row["extra_info"] = {"tools": _storable(_tool_schemas(cells["tools"]))} if cells.get("tools") else {}
        images = cells.get(names.get("images", "images"))
        if images:
            row["images"] = [self._spool.add(image) for image in read_images(images, path.parent)]
            if messages:
                _place_images(messages, len(row["images"]))
        return row

    def _messages(self, prompt: Any, cells: dict[str, Any], place: str) -> list[Message]:
        messages: list[Message] = _storable(read_messages(prompt, with_reasoning=self._conversations))
        system = cells.get("system", self._system)
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _storable(str(system))})
        if messages[-1]["role"] == "assistant" and not self._conversations:
            self.warnings.setdefault(
                "a prompt ends with the assistant's turn, and the model will answer after it", place
            )
        return messages

    def _with_answer(self, messages: list[Message], answer: Any, record: dict[str, Any]) -> list[Message]:
        """Up to the assistant's last turn, since nothing after it is learned."""
        if answer is not None and messages[-1]["role"] != "assistant":
            written = answer if isinstance(answer, list) else [{"role": "assistant", "content": str(answer)}]
            messages = [*messages, *_storable(read_messages(written, with_reasoning=True))]
        turns = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
        if not turns:
            raise _missing(f"turn of the assistant's after a prompt, and no `{self._answer_column}`", "answer", record)
        return messages[: turns[-1] + 1]

    def _as_written(self, record: dict[str, Any], prompt_column: str, row: RowFields) -> dict[str, Any]:
        """An environment gets every column. The row holds these under another name, or in another form."""
        held = {"prompt": row["messages"], "answer": row["ground_truth"]}
        columns = (prompt_column, self._answer_column, "reward_model", "system")
        return {
            key.strip(): _storable(value)
            for key, value in record.items()
            if key.strip().lower() in columns and value is not None and held.get(key.strip()) != value
        }

    def _truth(self, cells: dict[str, Any], record: dict[str, Any], source: str, place: str, plays: bool) -> Any:
        truth = cells.get(self._answer_column)
        is_named = "answer" in self._names
        if "reward_model" in cells and not is_named:
            truth = _mapping(cells, "reward_model").get("ground_truth", truth)
        if truth is not None:
            return truth
        if is_named or self._needs_truth(source):
            wanted = f"`{self._answer_column}`" if is_named else "`answer` or `reward_model.ground_truth`"
            raise _missing(wanted, "answer", record)
        if not plays and self._is_scored:
            self.warnings.setdefault("a row has no answer, so its reward gets the truth None", place)
        return None

    def _other_columns(self, record: dict[str, Any], prompt_column: str, place: str) -> dict[str, Any]:
        """They reach the reward under their own names."""
        others = {}
        for key, value in record.items():
            name = key.strip()
            if name.lower() == prompt_column or name.lower() in self._known or value is None:
                continue
            if name.lower() in self._prompt_columns and value:
                advice = f"`{prompt_column}` is the prompt, and the model does not see `{name}`. See prompts.columns"
                self.warnings.setdefault(advice, place)
            try:
                others[_storable(name)] = _storable(value)
            except BadRow:
                self.warnings.setdefault(f"the column {quoted(name)} is not text or numbers, and is left out", place)
        return others


def _cells(record: dict[str, Any], meaningful: Sequence[str]) -> dict[str, Any]:
    """Those that are not empty, by their names in lower case."""
    cells: dict[str, Any] = {}
    for key, value in record.items():
        if value is None or value == "":
            continue
        name = key.strip().lower()
        if name in cells and name in meaningful and cells[name] != value:
            raise BadRow(f"has two columns that read as `{name}`, and they differ. Rename one.")
        cells[name] = value
    return cells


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


def _tool_schemas(cell: Any) -> list[dict[str, Any]]:
    schemas = parse_cell(cell) if isinstance(cell, str) else cell
    if not isinstance(schemas, list) or not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow(f"`tools` must be a list of JSON schemas, not {quoted(cell)}.")
    return schemas


def _mapping(cells: dict[str, Any], name: str) -> dict[str, Any]:
    value = cells[name]
    if isinstance(value, str):  # a table's cell can only hold it as text
        value = parse_cell(value)
    if not isinstance(value, dict):
        raise BadRow(f"`{name}` must be an object, not {quoted(cells[name])}.")
    return value


def _storable(value: Any, depth: int = 0) -> Any:
    """Return `value`, or refuse it if JSON cannot hold it."""
    is_broken_text = isinstance(value, str) and not value.isascii() and value.encode(errors="ignore").decode() != value
    if is_broken_text or isinstance(value, bytes | set | complex):
        raise BadRow(f"holds {quoted(value)}, which is not valid text. Fix or remove it.")
    if isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise BadRow(f"is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            _storable(child, depth + 1)
    return value
