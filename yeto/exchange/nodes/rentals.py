"""The note that a launch's rented nodes have been given back."""

from yeto.exchange.records import Record, read_if_whole
from yeto.exchange.run import Run


class _Returned(Record):
    launch: int


def _key(run: Run) -> str:
    return f"{run.folder}/nodes-released.json"


def note_released(run: Run, launch: int) -> None:
    run.store.put(_key(run), _Returned(launch=launch).encode())


def is_released(run: Run, launch: int) -> bool:
    note = read_if_whole(_Returned, run.store, _key(run))
    return note is not None and note.launch == launch
