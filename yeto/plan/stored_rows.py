"""A resumed run keeps its stored rows, although a later yeto makes other rows of the same files."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from yeto.exchange.entries import Launch
from yeto.exchange.prompts import EncodedRows
from yeto.exchange.records import Malformed
from yeto.exchange.run import Run
from yeto.tasks.preprocess import COPIES, Data


def _essence(row: dict[str, Any]) -> tuple[str, str, str]:
    """What every version of the reader makes of a row alike."""
    return row["messages"][-1]["content"].strip(), str(row["ground_truth"]).strip(), row["data_source"]


def _essences(parts: Iterable[EncodedRows | None]) -> set[tuple[str, str, str]]:
    return {_essence(row) for rows in parts if rows for row in rows.decoded()}


def with_stored_rows(data: Data, run: Run, before: Launch) -> Data:
    """`data` with the run's own rows, if an earlier reader made those of the same prompts and answers."""
    if before.reader_version == data.reader_version or before.data == data.rows.dataset:
        return data
    with contextlib.suppress(Malformed):  # the launch then refuses the changed rows
        rows = EncodedRows.stored(run, before.data)
        held_out = EncodedRows.stored(run, before.held_out) if before.held_out else None
        is_as_long = rows.dataset.rows == data.rows.dataset.rows + data.left_out[COPIES]
        # Rows from validation.data may change on a resume, and those that were drawn from the data may not.
        is_drawn = bool(before.job.validation.hold_out)
        then, now = ((rows, held_out), (data.rows, data.held_out)) if is_drawn else ((rows,), (data.rows,))
        if is_as_long and _essences(then) == _essences(now):
            held_out = held_out if is_drawn else data.held_out
            return replace(data, rows=rows, held_out=held_out, reader_version=before.reader_version)
    return data
