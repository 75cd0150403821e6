"""What a launch saw on its nodes and started there. Only a bug report reads it."""

from typing import Any

from yeto.exchange.records import Record, read_if_whole
from yeto.exchange.run import Run


class Inspection(Record):
    card_tables: dict[str, str]
    """By node, as its tool printed them."""
    warnings: dict[str, list[str]]
    workers: dict[str, list[dict[str, Any]]]


def _key(run: Run) -> str:
    return f"{run.folder}/inspection.json"


def write_inspection(run: Run, inspection: Inspection) -> None:
    run.store.put_transient(_key(run), inspection.encode())


def read_inspection(run: Run) -> Inspection | None:
    return read_if_whole(Inspection, run.store, _key(run))
