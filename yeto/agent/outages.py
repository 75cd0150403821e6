"""Keeps track of the times in which a node cannot use the store."""

import time

from yeto.exchange.nodes.heartbeats import Outage

_NOTABLE_S = 1.5
"""A single failed request is no outage."""
_QUIET_S = 20.0
"""Failures that are closer than this belong to one outage."""


class OutageLog:
    def __init__(self) -> None:
        self._began = self._last_failure = float("-inf")
        self._last_notable: Outage | None = None

    def note(self, cause: str) -> None:
        now = time.monotonic()
        if now - self._last_failure > _QUIET_S:
            self._began = now
        self._last_failure = now
        if now - self._began >= _NOTABLE_S:
            self._last_notable = Outage(cause=cause, seconds=round(now - self._began), is_over=False)

    def report(self, workers_wait: bool) -> Outage | None:
        """The outages for a heartbeat. That one is being written, so only a worker can still be in trouble."""
        return self._last_notable and self._last_notable.model_copy(update={"is_over": not workers_wait})
