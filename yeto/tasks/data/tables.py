"""The rows of a CSV file or of an Excel workbook. Whatever stands above the header is a title."""

import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from yeto.errors import BadInput
from yeto.tasks.data.cells import FormattedNumber

Records = Iterator[tuple[str, Any]]
MAX_WORKBOOK_MIB = 512
_DISGUISE = re.compile(r"%|[?#]/[?#\d]|^00+$")
"""The formats of a percentage, of a fraction and of leading zeros."""
_TITLE_LINES = 20
_DELIMITERS = ",;\t|"


def wanted_columns(names: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in names)


class Header(NamedTuple):
    """What a header names, in lower case."""

    prompt_columns: Sequence[str]
    answer_columns: Sequence[str]
    needs_prompt: bool = True
    """False where an environment may give the first messages."""

    def fits(self, cells: Sequence[str]) -> bool:
        return self.likeness(cells)[0] if self.needs_prompt else any(cell.strip() for cell in cells)

    def likeness(self, cells: Sequence[str]) -> tuple[bool, ...]:
        """A title may hold the word `Question`, so a line that also names the answer is preferred.

        A spreadsheet pads a title with empty cells, so a line with several names is too.
        """
        names = {cell.strip().lower() for cell in cells}
        names_answer = not names.isdisjoint((*self.answer_columns, "reward_model"))
        return (
            not names.isdisjoint(self.prompt_columns),
            names_answer,
            len(names - {""}) > 1,
            len(cells) > 1,
            any(names),
        )

    def refusal(self, place: str, first_line: str) -> BadInput:
        return BadInput(
            f"{place}: has no header with {wanted_columns(self.prompt_columns)}, and an answer. "
            f"It begins with {first_line[:80]!r}. Name your columns in prompts.columns."
        )


def _column_names(cells: Sequence[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    repeated = next((name for name in names if name and names.count(name) > 1), None)
    if repeated:
        raise BadInput(f"{place}: has two columns named `{repeated}`. Rename one.")
    return names


def _trimmed(cell: str) -> str:
    """Text of several lines may be code, whose first indent matters."""
    return cell.strip("\n").rstrip() if "\n" in cell else cell.strip()


def read_csv(path: Path, lines: Iterator[str], header: Header, cell_limit: int) -> Records:
    csv.field_size_limit(cell_limit)
    top = list(itertools.islice(lines, _TITLE_LINES))
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(top, 1)
        for delimiter in _DELIMITERS
    ]
    if not any(line.strip() for line in top):
        return
    above, delimiter, cells = max(candidates, key=lambda candidate: header.likeness(candidate[2]))
    if not header.fits(cells):
        raise header.refusal(f"{path}:1", next(line.strip() for line in top if line.strip()))
    reader = csv.reader(itertools.chain(top[above:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    yield from _csv_rows(path, reader, _column_names(cells, f"{path}:{above}"), above)


def _csv_rows(path: Path, reader: Any, names: list[str], above: int) -> Records:
    line = above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise BadInput(
                    f"{path}:{line}: has {len(cells)} cells for {len(names)} columns. "
                    "Quote a cell that holds the delimiter."
                )
            if reader.dialect.delimiter == "\t" and any(_holds_rows(cell, len(names)) for cell in cells):
                raise BadInput(
                    f'{path}:{line}: a `"` opens a cell that takes in the next rows. Double it, or remove it.'
                )
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != names:
                yield f"{path}:{line}", {name: _trimmed(cell) for name, cell in zip(names, cells, strict=False) if name}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}:{line}: is not valid CSV: {error}. Check its quotes.") from None


def _holds_rows(cell: str, columns: int) -> bool:
    """Whether its first line ends as a row does. Tabs that indent are no delimiters."""
    first_line, line_break, _ = cell.partition("\n")
    return bool(line_break) and 0 < first_line.lstrip("\t").count("\t") < columns


def read_workbook(path: Path, header: Header) -> Records:
    """The first sheet that has a header. A formula counts as the value that was last saved for it."""
    import openpyxl

    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # of styles and extensions that it passes over
            _require_small_parts(path, file)
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                rows = ([_value_of(cell) for cell in row] for row in sheet.iter_rows())
                top = list(itertools.islice(rows, _TITLE_LINES))
                texts = [["" if cell is None else str(cell) for cell in row] for row in top]
                if any(map(header.fits, texts)):
                    above, cells = max(enumerate(texts, 1), key=lambda numbered: header.likeness(numbered[1]))
                    place = f"{path}: {sheet.title}, row"
                    names = _column_names(cells, f"{place} {above}")
                    yield from _sheet_rows(place, itertools.chain(top[above:], rows), names, above, header)
                    return
    except BadInput:
        raise
    except Exception as error:  # a damaged workbook may raise anything
        raise BadInput(f"{path}: is not a valid Excel workbook: {error}. Save it again as .xlsx.") from None
    raise BadInput(
        f"{path}: no sheet has a header with {wanted_columns(header.prompt_columns)}. "
        "Name your columns in prompts.columns."
    )


def _require_small_parts(path: Path, file: IO[bytes]) -> None:
    """A workbook's texts are read all at once, and a small file may unpack to any size."""
    if any(part.file_size > MAX_WORKBOOK_MIB << 20 for part in zipfile.ZipFile(file).infolist()):
        raise BadInput(f"{path}: unpacks to more than the limit of {MAX_WORKBOOK_MIB} MiB. Save it as CSV.")


def _value_of(cell: Any) -> Any:
    is_number = isinstance(cell.value, int | float) and not isinstance(cell.value, bool)
    return FormattedNumber(cell.value) if is_number and _DISGUISE.search(cell.number_format) else cell.value


def _sheet_rows(place: str, rows: Iterator[Sequence[Any]], names: list[str], above: int, header: Header) -> Records:
    for number, row in enumerate(rows, above + 1):
        cells = [_trimmed(cell) if isinstance(cell, str) else cell for cell in row]
        if any(cell not in (None, "") for cell in cells):
            values = dict(itertools.zip_longest(names, cells[: len(names)]))
            # An empty answer must not look like a column that the file lacks.
            blanks = {name: "" for name in names if name.lower() in header.answer_columns and values[name] is None}
            yield f"{place} {number}", {name: cell for name, cell in values.items() if name} | blanks
