"""Cells that do not hold what their author typed: empty ones, and those that a spreadsheet has converted."""

import datetime
import math
import re
from typing import Any

from yeto.errors import quoted

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_EXPORTED_DATE = re.compile(rf"\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d|\d{{4}}-\d\d-\d\d[ T]00:00:00")
"""What Excel and pandas write to a CSV file for a typed 1/2 or 3-4."""
_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")


class BadRow(Exception):
    """A row that cannot be read. The reader puts the row's place before the message."""


class FormattedNumber(float):
    """A workbook's number that is shown as something else, such as 0.25 for 25%."""


def is_empty(value: Any) -> bool:
    """A data frame writes an empty cell as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def require_as_typed(value: Any, column: str, kind: str) -> None:
    """Refuse a prompt or an answer that a spreadsheet has changed. `kind` is its file's ending."""
    is_csv = kind in (".csv", ".tsv")
    is_date = isinstance(value, datetime.datetime | datetime.time | datetime.timedelta)
    if is_date or (is_csv and isinstance(value, str) and _EXPORTED_DATE.fullmatch(value)):
        problem = f"is the date or time {value}, which a spreadsheet makes of a typed 1/2 or 3:30"
    elif isinstance(value, FormattedNumber):
        problem = f"holds {float(value):g}, and shows it as a percentage, as a fraction or with leading zeros"
    elif (is_csv or kind == ".xlsx") and isinstance(value, str) and _ERROR.fullmatch(value):
        raise BadRow(f"`{column}` {quoted(value)} is a spreadsheet's error. Correct the cell.")
    else:
        return
    raise BadRow(f"`{column}` {problem}. Format the column as text, and type the cell again.")
