"""Each row's record, as `yeto rl rows` gives it."""

from typing import Any, get_args

from yeto.errors import BadInput, quoted, suggestion
from yeto.exchange.history.rows import Flag, row_summaries
from yeto.exchange.journal.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.report.samples import shown_truth


def require_rewarded(journal: Journal, lacks: str) -> None:
    """Refuse a run whose answers no reward scored. `lacks` says what it therefore does not have."""
    job = journal.refresh().spec.job
    if not job.method.has_samplers or not job.is_scored:
        raise BadInput(f"The run {journal.run.name} trains without a reward, so it has {lacks}. Name another run.")


def row_records(journal: Journal, source: str | None, flag: str | None) -> list[dict[str, Any]]:
    """Rows count from 1, as in `samples`. With a `flag`, they have the texts by which a user finds them in a file."""
    if flag not in (None, *get_args(Flag)):
        raise BadInput(f"There is no flag {quoted(flag)}. {suggestion(str(flag), get_args(Flag))}")
    require_rewarded(journal, "no record of its rows")
    summaries = row_summaries(journal)
    sources = {summary.data_source for summary in summaries}
    if source is not None and sources and source not in sources:
        raise BadInput(f"The run has scored no row of {quoted(source)}. {suggestion(source, sorted(sources))}")
    records = [
        vars(summary) | {"row": summary.row + 1}
        for summary in summaries
        if source in (None, summary.data_source) and flag in (None, *summary.flags)
    ]
    if flag:
        stored = StoredRows(journal.run, journal.state.spec.data)
        for record in records:
            row = stored[record["row"] - 1]
            record.update(prompt=row.messages, ground_truth=shown_truth(row.ground_truth))
    return records
