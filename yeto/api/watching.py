"""Polls a run's status until the run ends."""

import time
from collections.abc import Callable, Iterator

from yeto.errors import YetoError
from yeto.exchange.journal import Journal
from yeto.report.status import Status, read_status
from yeto.store.base import StoreError
from yeto.store.opening import WORKER_PATIENCE


def poll_status(journal: Journal, say: Callable[[str], None]) -> Iterator[Status]:
    """A status each second, up to the one that ends the run. It outlasts a short outage of the store, as a run does."""
    last_read = last_alive = time.monotonic()
    while True:
        try:
            status = read_status(journal)
        except StoreError as error:
            if time.monotonic() - last_read > WORKER_PATIENCE:
                raise
            say(f"warning: {error}")
            time.sleep(1)
            continue
        last_read = time.monotonic()
        yield status
        if status.has_ended:
            return

        if status.state != "stalled":
            last_alive = last_read
        faults = journal.state.spec.job.faults
        patience = 2 * faults.silence_s + (faults.hang_s if status.excluded else 0)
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
