"""Tries a reward again when it raises, and waits while its service is down.

One failure cannot tell an outage from an answer that the reward chokes on. So a call that is known to have worked is
repeated: if that fails too, the service is down.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from yeto.errors import YetoError
from yeto.tasks.workers import CallFailed

ResultT = TypeVar("ResultT")
TRIES = 6
"""For one call, while the service is up."""
_FIRST_WAIT_S = 0.1
_LONGEST_WAIT_S = 5


class Retrier:
    """For one reward, or one environment."""

    def __init__(
        self, outage_s: float, known_good: Callable[[], Awaitable[Any]], *, what: str = "reward", tries: int = TRIES
    ) -> None:
        self._what = what
        self._tries = tries
        self._outage_s = outage_s
        self._known_good = known_good
        self._last_success = 0.0
        self._checking = asyncio.Lock()
        self.outage: str | None = None
        """What the reward raises, while every call waits."""

    async def call(self, attempt: Callable[[], Awaitable[ResultT]]) -> ResultT:
        failures = 0
        while True:
            if self.outage:  # no call adds to the load of a service that is down
                await self._wait_until_up(time.monotonic())
            try:
                result = await attempt()
            except CallFailed as failure:
                failures += 1
                if not failure.was_raised or failures == self._tries:
                    raise
                failed_at = time.monotonic()
                await asyncio.sleep(_FIRST_WAIT_S * 2 ** (failures - 1) * random.uniform(0.5, 1.5))
                if await self._wait_until_up(failed_at):
                    failures = 0
            else:
                self._last_success = time.monotonic()
                self._known_good = attempt
                return result

    async def _wait_until_up(self, since: float) -> bool:
        """Until some call has succeeded after `since`. Returns whether that took an outage's wait."""
        started = time.monotonic()
        async with self._checking:
            wait = _FIRST_WAIT_S
            while self._last_success <= since:
                try:
                    await self._known_good()
                    self._last_success = time.monotonic()
                except CallFailed as failure:
                    self._note_outage(failure, time.monotonic() - since)
                    await asyncio.sleep(wait)
                    wait = min(2 * wait, _LONGEST_WAIT_S)
            self.outage = None
        return time.monotonic() - started > _LONGEST_WAIT_S

    def _note_outage(self, failure: CallFailed, seconds: float) -> None:
        self.outage = failure.error
        if seconds > self._outage_s:
            raise YetoError(
                f"The {self._what} failed in every call for rollout.reward_outage_s, {self._outage_s:g} s. "
                f"The last time:\n{failure.traceback}{failure.error}"
            ) from None
