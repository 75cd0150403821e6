"""Polls a run's status until the run ends."""

import time
from collections.abc import Callable, Iterator

from yeto.agent.loop import LONGEST_OUTAGE_S
from yeto.errors import YetoError
from yeto.exchange.journal.journal import Journal
from yeto.report.status import Status, read_status
from yeto.store.base import StoreError

_WARN_EVERY_S = 60


def poll_status(journal: Journal, say: Callable[[str], None]) -> Iterator[Status]:
    """A status each second, up to the one that ends the run. It outlasts an outage of the store, as a run does."""
    last_read = last_alive = time.monotonic()
    warned_at = float("-inf")
    while True:
        try:
            status = read_status(journal)
            faults = journal.state.spec.job.faults
            patience = 2 * faults.silence_s + (faults.hang_s if status.excluded else 0)
            if status.state == "stalled" and time.monotonic() - last_alive > patience / 2:
                _require_writable(journal)
        except StoreError as error:
            last_alive = time.monotonic()
            if last_alive - last_read > LONGEST_OUTAGE_S:
                raise
            if last_alive - warned_at > _WARN_EVERY_S:
                say(f"warning: {error} Waiting for it.")
                warned_at = last_alive
            time.sleep(1)
            continue
        last_read = time.monotonic()
        yield status
        if status.has_ended:
            return
        if status.state != "stalled":
            last_alive = last_read
        if last_read - last_alive > patience:
            raise YetoError(
                f"The run has stalled, waiting for {status.waiting_for}. Launch it again under its name to resume it."
            )
        time.sleep(1)


def wait_for_end(journal: Journal, say: Callable[[str], None]) -> Status:
    step = None
    for status in poll_status(journal, say):
        if status.step != step:
            step = status.step
            say(f"step {step}/{status.steps}")
    return status


def _require_writable(journal: Journal) -> None:
    """A store that takes no writes makes every node look silent. A read-only observer cannot tell, and waits too."""
    key = f"{journal.run.folder}/follower"
    journal.run.store.put_transient(key, b"")
    journal.run.store.delete(key)
