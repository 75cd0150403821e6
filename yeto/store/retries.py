"""The one rule for a store in trouble: try again with growing pauses, for as long as the caller's patience lasts."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from yeto.store.base import StoreError

log = logging.getLogger(__name__)
T = TypeVar("T")

Waiting = Callable[[str], None]
"""Told the cause after each failed try."""

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 3.0
_LOG_EVERY_S = 30
_logged_at = float("-inf")


def _log_wait(error: StoreError) -> None:
    """Every thread meets the same outage, for up to a day."""
    global _logged_at
    if time.monotonic() - _logged_at > _LOG_EVERY_S:
        _logged_at = time.monotonic()
        log.info("waiting for the store: %s", error)


class Passing(StoreError):
    """Trouble that usually ends by itself, such as a lost connection."""


@dataclass(frozen=True)
class Patience:
    seconds: float = 0
    waiting: Waiting | None = None
    """A run's processes give one. They wait out a refusal too, since a person or a token service may yet fix it."""

    def keep_trying(self, attempt: Callable[[], T], is_answer: Callable[[StoreError], bool] = lambda _: False) -> T:
        """`is_answer` tells the errors that the caller expects, which are raised at once."""
        deadline: float | None = None
        pause = _FIRST_PAUSE_S
        while True:
            try:
                return attempt()
            except StoreError as error:
                if is_answer(error) or not (self.waiting or isinstance(error, Passing)):
                    raise
                deadline = deadline or time.monotonic() + self.seconds
                if time.monotonic() + pause > deadline:
                    raise
                _log_wait(error)
                if self.waiting:
                    self.waiting(str(error))
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, _LONGEST_PAUSE_S)
