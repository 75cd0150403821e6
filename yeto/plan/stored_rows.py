"""A resumed run keeps its stored rows, although a later yeto makes other rows of the same files."""

import contextlib
from dataclasses import replace
from typing import Any

from yeto.config.job import Job
from yeto.exchange.entries import Launch
from yeto.exchange.prompts import EncodedRows
from yeto.exchange.records import Malformed
from yeto.exchange.run import Run
from yeto.tasks.preprocess import Data


def _essence(row: dict[str, Any], job: Job) -> tuple[str, ...]:
    """What every version of the reader makes of a row alike."""
    if job.is_sft:  # later readers take more of a conversation's columns, and add them after its first line
        opening = next(message["content"] for message in row["messages"] if message["role"] != "system")
        return opening.strip().partition("\n")[0], row["data_source"]
    prompt = row["messages"][-1]["content"].strip() if row["messages"] else ""
    return prompt, str(row["ground_truth"]).strip(), row["data_source"]


def _essences(job: Job, *parts: EncodedRows | None) -> set[tuple[str, ...]]:
    return {_essence(row, job) for rows in parts if rows for row in rows.decoded()}


def with_stored_rows(data: Data, run: Run, before: Launch) -> Data:
    """`data` with the run's own rows, if an earlier reader made those of the same prompts and answers."""
    if before.reader_version == data.reader_version:
        return data
    job = before.job
    with contextlib.suppress(Malformed):  # the launch then refuses the changed rows
        rows = EncodedRows.stored(run, before.data)
        # Rows from validation.data may change on a resume, and those that were drawn from the data may not.
        is_drawn = bool(job.validation.hold_out)
        drawn = EncodedRows.stored(run, before.held_out) if before.held_out and is_drawn else None
        then = _essences(job, rows, drawn)
        now = _essences(job, data.rows, data.held_out if is_drawn else None)
        # Either reader may have left out rows that the other kept.
        left_out = _essences(job, data.left_out_rows)
        if then <= now | left_out and {essence[0] for essence in now} <= {essence[0] for essence in then}:
            held_out = drawn if is_drawn else data.held_out
            return replace(data, rows=rows, held_out=held_out, reader_version=before.reader_version)
    return data
