"""What can be removed of a run. Every key lies in the run's own folder."""

from concurrent.futures import ThreadPoolExecutor

from yeto.errors import BadInput
from yeto.exchange.journal import Journal
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.retention import obsolete
from yeto.store.base import Listed


def removable(journal: Journal, *, everything: bool) -> list[Listed]:
    """Without `everything`, the run can still be resumed, and its newest releases built."""
    run = journal.run
    state = journal.refresh()
    if everything:
        if not state.end:
            raise BadInput(f"The run {run.name} has not ended. Stop it first: yeto rl stop {run.name}")
        return run.store.objects(run.folder)
    streams = ((Stream(run.store, run.stream(format)), newest.key) for format, newest in state.releases.items())
    return [listed for stream, newest in streams for listed in obsolete(stream, newest, kept=1 if state.end else 2)]


def remove(journal: Journal, objects: list[Listed]) -> int:
    """Returns the number of abandoned uploads that it also discarded."""
    run = journal.run
    first_entry = run.journal_key(0)  # it goes last, so that a removal that breaks off can be repeated
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run.store.delete, (listed.key for listed in objects if listed.key != first_entry)))
    aborted = run.store.abort_uploads(run.folder) if journal.state.end else 0
    if any(listed.key == first_entry for listed in objects):
        run.store.delete(first_entry)
    return aborted
