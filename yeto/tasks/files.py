"""Records from JSON Lines, JSON, CSV and parquet files, each with its place for a message."""

import csv
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic_core

from yeto.config.text import encoding_of, read_text
from yeto.errors import BadInput

MAX_ROW_CHARACTERS = 1 << 20
MAX_JSON_MIB = 512
PROMPT_COLUMNS = ("prompt", "question")
_TITLE_LINES = 20

Records = Iterator[tuple[str, Any]]


def read_records(path: Path, prompt_columns: Sequence[str] = PROMPT_COLUMNS) -> Records:
    """A CSV file's header is the first line that names one of `prompt_columns`."""
    table = functools.partial(_csv, prompt_columns=prompt_columns)
    readers: dict[str, Callable[[Path], Records]] = {
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".json": _json,
        ".csv": table,
        ".tsv": table,
        ".parquet": _parquet,
    }
    if not path.is_file():
        raise BadInput(
            f"{path}: there is no such data file. Correct `data` in the job; it is relative to the job file."
        )
    if path.suffix.lower() not in readers:
        raise BadInput(f"{path}: is of no known kind. Name a file that ends in one of {', '.join(readers)}.")
    try:
        yield from readers[path.suffix.lower()](path)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror or error}. Check the file.") from None


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        number = 0
        try:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    raise BadInput(
                        f"{path}:{number}: is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it."
                    )
                if not line.isascii():
                    line.encode()  # fails on a byte that was no text
                yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise BadInput(f"{path}:{max(number, 1)}: is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}:{line + error.lineno - 1}: is not valid JSON: {error.msg}, at column {error.colno}. Fix the line."
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(f"{path}:{line}: is nested too deeply, or has an enormous number. Simplify it.") from None


def _json_lines(path: Path) -> Records:
    name = str(path)
    for number, line in enumerate(_lines(path), 1):
        try:
            yield f"{name}:{number}", pydantic_core.from_json(line)
        except ValueError:  # the slower parser gives the better message
            if line.strip():
                yield f"{name}:{number}", _parse(line.strip(), path, number)


def _json(path: Path) -> Records:
    text = read_text(path, MAX_JSON_MIB)
    if not text.lstrip().startswith("["):
        yield from _json_lines(path)
        return
    for number, record in enumerate(_parse(text, path, 1), 1):
        yield f"{path}: row {number}", record


def _csv(path: Path, prompt_columns: Sequence[str]) -> Records:
    """Whatever stands above the header is a title."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path)
    for above, line in zip(range(1, _TITLE_LINES + 1), lines, strict=False):
        for delimiter in ",;\t|":
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if len(header) > 1 and any(cell.lower() in prompt_columns for cell in header):
                yield from _csv_rows(
                    path, csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), header, above
                )
                return
    first = next((line.strip() for line in _lines(path) if line.strip()), None)
    if first:
        raise BadInput(
            f"{path}:1: has no header with `{'` or `'.join(prompt_columns)}`, and an answer. "
            f"It begins with {first[:80]!r}. Name your columns in prompts.columns."
        )


def _csv_rows(path: Path, reader: Any, header: list[str], above: int) -> Records:
    line = above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadInput(
                    f"{path}:{line}: has {len(cells)} cells for {len(header)} columns. "
                    "Quote a cell that holds the delimiter."
                )
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                yield f"{path}:{line}", {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}:{line}: is not valid CSV: {error}. Check its quotes.") from None


def _parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
        name = str(path)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield f"{name}: row {number}", record
    except pyarrow.ArrowException as error:
        raise BadInput(f"{path}: is not a valid parquet file: {error} Write it again.") from None
