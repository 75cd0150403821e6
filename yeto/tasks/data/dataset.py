"""Turns the records of a job's data files into rows: messages, a truth and a data source."""

import functools
import glob
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from yeto.config.files.schema import matching_paths
from yeto.config.job import DATASET_PREFIX, PromptsConfig
from yeto.errors import BadInput, quoted, some
from yeto.exchange.prompts import IMAGE_MARK, ImageSpool
from yeto.tasks.chat.messages import Message, listed_messages, parse_cell, parsed
from yeto.tasks.data.cells import BadRow, is_empty
from yeto.tasks.data.files import MAX_ROW_CHARACTERS, kind_of, read_records
from yeto.tasks.data.hub_datasets import dataset_files, repository_of
from yeto.tasks.data.images import read_images
from yeto.tasks.data.row_forms import (
    ANSWER_COLUMNS,
    CHAT_COLUMNS,
    OWN_PROMPT_COLUMNS,
    Cells,
    NothingToLearn,
    answer_messages,
    prompt_columns,
    read_prompt,
    restore_integers,
    to_learn,
    tool_schemas,
    unseen_by_rl,
    with_answer,
)
from yeto.tasks.data.tables import wanted_columns

READER_VERSION = 3
"""Raise it when the same files give other rows."""
MAX_DEPTH = 32
_TOTALS = re.compile(r"(?i)((grand )?totals?|\u5408\u8ba1|\u603b\u8ba1):?")
RowFields = dict[str, Any]
"""The fields of a `Row`. A row that gives SFT nothing to learn has the cause under UNUSABLE."""
UNUSABLE = "unusable"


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
    """Reads a job's files into rows.

    `needs_truth` says whether a data source's rows must have an answer, and `plays` if it has an environment.

    Where rows are `conversations` to learn from, the answer becomes their last message. Without `is_scored`, no reward
    reads it.
    """

    def __init__(
        self,
        settings: PromptsConfig,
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
        self._prompt_columns = self._named("prompt", prompt_columns(for_sft=conversations))
        self._answer_columns = self._named("answer", ANSWER_COLUMNS)
        usual = ("answer", "data_source", "images", "extra_info", "reward_model", "system")
        self._known = {self._names.get(name, name) for name in usual}
        self._meaningful = {*self._prompt_columns, *self._answer_columns, *self._known}
        self.unread_columns: dict[str, str] = {}
        """The columns of SFT's rows that reach no token, each with the place where it was first met."""
        self.warnings: dict[str, str] = {}
        """What the user should know, each with the place where it was first met."""

    def _named(self, key: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        return (self._names[key],) if key in self._names else usual

    def read_named(self, names: str | Sequence[str], *, held_out: bool) -> Iterator[tuple[str, RowFields]]:
        """Read files, globs and datasets on the hub. A dataset's name is its rows' `data_source`."""
        for name in [names] if isinstance(names, str) else names:
            is_dataset = name.startswith(DATASET_PREFIX)
            for path in dataset_files(name, held_out=held_out) if is_dataset else data_files(name):
                yield from self.read(path, repository_of(name) if is_dataset else None)

    def read_made(self, records: list[dict[str, Any]], source: str, maker: str) -> Iterator[tuple[str, RowFields]]:
        """Read the records that an environment's library has made. `prompts.columns` does not apply to them."""
        reader = RowReader(PromptsConfig(system=self._system), self._spool, self._needs_truth, self._plays)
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
        records = read_records(path, self._prompt_columns, self._answer_columns, self._encoding, not self._plays)
        for place, record in records:
            row = self._placed_row(record, source, path, place)
            asked = row["messages"][:-1] if self._conversations and UNUSABLE not in row else row["messages"]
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
        cells = Cells(_cells(record, self._meaningful), _kind_of(path))
        source = str(cells.values.get(self._names.get("data_source", "data_source"), source))
        for name in ("videos", "audios"):
            if cells.values.get(name) not in (None, "[]", []) and not (self._plays and self._plays(source)):
                raise BadRow(f"has `{name}`, and a model is given only text and images. Remove such rows.")
        if self._conversations:
            try:
                row = self._conversation(record, cells, source, place)
            except NothingToLearn as cause:
                row = {"messages": cells.prompt, "ground_truth": None, "data_source": source, UNUSABLE: str(cause)}
        else:
            row = self._task(record, cells, source, place)
        if _size(row) > MAX_ROW_CHARACTERS:
            raise BadRow(f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
        if UNUSABLE in row:
            return row
        for key in sorted(cells.unread_keys):
            self.warnings.setdefault(f"a message has the key {quoted(key)}, which the model does not see", place)
        images = cells.values.get(self._names.get("images", "images"))
        if isinstance(images, str) and images.startswith("["):
            images = parse_cell(images)
        if images and cells.images:
            raise BadRow("has images both in its messages and in the column `images`. Keep one of the two.")
        if images or cells.images:
            row["images"] = [self._spool.add(image) for image in read_images(images or cells.images, path.parent)]
            if row["messages"]:
                _place_images(row["messages"], len(row["images"]))
        return row

    def _prompt_column(self, record: dict[str, Any], cells: Cells) -> str:
        is_alpaca = "instruction" in cells and "output" in cells and not cells.first((*CHAT_COLUMNS, "answer"))
        if self._conversations and is_alpaca and "prompt" not in self._names:
            return "instruction"  # a `prompt` beside it is the whole row, formatted for some other model
        column = cells.first(self._prompt_columns)
        if column:
            return column
        empty = next((key.strip() for key in record if key.strip().lower() in self._prompt_columns), None)
        if not empty:
            raise _missing(wanted_columns(self._prompt_columns), "prompt", record)
        problem = f"its `{empty}` is empty. Fill it in, or remove the row."
        raise NothingToLearn(problem) if self._conversations else BadRow(problem)

    def _answer_column(self, record: dict[str, Any], cells: Cells) -> str:
        """An empty cell is a missing answer, and no reason to take another column for it."""
        if self._answer_columns[0] in cells:
            return self._answer_columns[0]
        present = {key.strip().lower() for key, value in record.items() if value is not None}
        return next(filter(present.__contains__, self._answer_columns), self._answer_columns[0])

    def _conversation(self, record: dict[str, Any], cells: Cells, source: str, place: str) -> RowFields:
        """A row of SFT's, with its answer as its last message."""
        column = self._prompt_column(record, cells)
        answer_column = self._answer_column(record, cells)
        messages = read_prompt(cells, column, self._system, for_sft=True)
        cells.prompt = messages
        if "reward_model" in cells and "answer" not in self._names and messages[-1]["role"] != "assistant":
            truth = _mapping(cells, "reward_model").get("ground_truth")
            if not is_empty(truth):
                answer_column = "reward_model"
                cells.values[answer_column] = truth
        # Beside a whole conversation, an `answer` is the truth for some reward.
        sets_apart = column in OWN_PROMPT_COLUMNS or "answer" in self._names or messages[-1]["role"] != "assistant"
        if sets_apart and answer_column in cells:
            answer = answer_messages(cells, answer_column)
            messages = with_answer(messages, answer, learns_prompt=not listed_messages(cells.values[column]))
        elif sets_apart and any(key.strip().lower() == answer_column for key in record if record[key] is not None):
            raise NothingToLearn(f"its `{answer_column}` is empty. Fill it in, or remove the row.")
        elif not listed_messages(cells.values[column]):
            messages = []  # the answers of a `history` are not the row's
        whole_conversation = messages
        messages = to_learn(messages, cells)
        if not messages:
            raise NothingToLearn(
                _missing(f"turn of the assistant's to learn, and no `{answer_column}`", "answer", record)
            )
        if len(messages) < len(whole_conversation):
            warning = "a conversation goes on after the last turn that is learned, and those messages are left out"
            self.warnings.setdefault(warning, place)
        tools = tool_schemas(cells)
        restore_integers(messages, tools)
        self._note_unread(cells, messages, place)
        extra_info = {"tools": tools} if tools else {}
        return {"messages": messages, "ground_truth": None, "data_source": source, "extra_info": extra_info}

    def _note_unread(self, cells: Cells, messages: list[Message], place: str) -> None:
        read = {self._names.get(name, name) for name in ("data_source", "images")} | cells.used
        for name, value in cells.values.items():
            is_copy = name in read or any(value == message["content"] for message in messages)
            if not is_copy and value not in ([], "[]") and name not in self.unread_columns:
                self.unread_columns[name] = place

    def _task(self, record: dict[str, Any], cells: Cells, source: str, place: str) -> RowFields:
        """A row of RL's: a prompt, a truth, and other columns for its reward."""
        plays = bool(self._plays and self._plays(source))
        if plays:  # an environment's columns mean what it says
            column = cells.first(self._named("prompt", OWN_PROMPT_COLUMNS))
            answer_column = self._answer_columns[0]
        else:
            column = self._prompt_column(record, cells)
            answer_column = self._answer_column(record, cells)
        messages = read_prompt(cells, column, self._system, for_sft=False) if column else []
        truth = self._truth(cells, answer_column)
        if messages and messages[-1]["role"] == "assistant":
            if column in CHAT_COLUMNS and len(messages) > 1:
                last_answer = messages.pop()["content"]
                if truth is None and not is_empty(last_answer):
                    truth = last_answer
            else:
                warning = "a prompt ends with the assistant's turn, and the model will answer after it"
                self.warnings.setdefault(warning, place)
        if not plays:
            self._check_prompt(messages, cells, place)
        if truth is None:
            self._require_no_truth_needed(record, source, place, plays)
        for message in messages:
            message.pop("weight", None)
        row: RowFields = {"messages": messages, "ground_truth": truth, "data_source": source}

        has_others = len(cells.values) > bool(column) + (self._answer_columns[0] in cells)
        others = self._other_columns(record, column, place) if has_others else {}
        if plays:
            others |= self._as_written(record, column, row)
        if others or "extra_info" in cells:
            row["extra_info"] = others | (_mapping(cells, "extra_info") if "extra_info" in cells else {})
        return row

    def _check_prompt(self, messages: list[Message], cells: Cells, place: str) -> None:
        """Refuse an RL prompt that asks nothing, and name the columns that look like a part of it."""
        if all(is_empty(message["content"]) for message in messages) and not self._has_images(cells):
            raise BadRow("has an empty prompt. Fill it in, or remove the row.")
        for name in unseen_by_rl(cells):
            self.warnings.setdefault(f"the model does not see the column `{name}`", place)

    def _has_images(self, cells: Cells) -> bool:
        return bool(cells.values.get(self._names.get("images", "images")))

    def _as_written(self, record: dict[str, Any], prompt_column: str | None, row: RowFields) -> dict[str, Any]:
        """An environment gets every column. The row holds these under another name, or in another form."""
        held = {"prompt": row["messages"], "answer": row["ground_truth"]}
        columns = (prompt_column, self._answer_columns[0], "reward_model", "system")
        return {
            key.strip(): value
            for key, value in record.items()
            if key.strip().lower() in columns and value is not None and held.get(key.strip()) != value
        }

    def _truth(self, cells: Cells, column: str) -> Any:
        if "reward_model" in cells and "answer" not in self._names:
            reward_model = _mapping(cells, "reward_model")
            if "ground_truth" in reward_model:
                truth = reward_model["ground_truth"]
                return None if is_empty(truth) else truth
        if column not in cells:
            return None
        truth = cells.take(column)
        if column != self._answer_columns[0] and listed_messages(truth):  # TRL's completion
            return answer_messages(cells, column)[-1]["content"]
        return truth

    def _require_no_truth_needed(self, record: dict[str, Any], source: str, place: str, plays: bool) -> None:
        if "answer" in self._names:
            raise _missing(f"`{self._answer_columns[0]}`", "answer", record)
        if self._needs_truth(source):
            raise _missing("`answer` or `reward_model.ground_truth`", "answer", record)
        if not plays and self._is_scored:
            self.warnings.setdefault("a row has no answer, so its reward gets the truth None", place)

    def _other_columns(self, record: dict[str, Any], column: str | None, place: str) -> dict[str, Any]:
        """The remaining columns, which reach the reward under their own names."""
        others = {}
        for key, value in record.items():
            name = key.strip()
            if name.lower() == column or name.lower() in self._known or value is None:
                continue
            if name.lower() in OWN_PROMPT_COLUMNS and name.lower() in self._prompt_columns and value:
                advice = f"`{column}` is the prompt, and the model does not see `{name}`. See prompts.columns"
                self.warnings.setdefault(advice, place)
            try:
                _size([name, value])
            except BadRow:
                self.warnings.setdefault(f"the column {quoted(name)} is not text or numbers, and is left out", place)
            else:
                others[name] = value
        return others


_kind_of = functools.lru_cache(8)(kind_of)


def _cells(record: dict[str, Any], meaningful: Collection[str]) -> dict[str, Any]:
    """The cells that are not empty, by their names in lower case."""
    cells: dict[str, Any] = {}
    for key, value in record.items():
        if is_empty(value):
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


def _mapping(cells: Cells, name: str) -> dict[str, Any]:
    value = parsed(cells.values[name])
    if not isinstance(value, dict):
        raise BadRow(f"`{name}` must be an object, not {quoted(cells.values[name])}.")
    return value


def _size(value: Any, depth: int = 0) -> int:
    """The characters of its texts, and one for any other value. It refuses what JSON cannot hold."""
    if isinstance(value, str):
        if value.isascii() or value.encode(errors="ignore").decode() == value:
            return len(value)
    elif isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise BadRow(f"is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        children = [*value, *value.values()] if isinstance(value, dict) else value
        return sum([_size(child, depth + 1) for child in children])
    elif not isinstance(value, bytes | set | complex):
        return 1
    raise BadRow(f"holds {quoted(value)}, which is not valid text. Fix or remove it.")
