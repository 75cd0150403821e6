"""Decides whose fault a failed call of a reward or an environment is: the answer's, a service's or the code's.

One failure cannot tell an outage from an answer that the code chokes on. So a call that is known to have worked is
repeated: if that fails too, the service is down.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from yeto.config.job import Job
from yeto.errors import YetoError
from yeto.tasks.workers.process import CallFailed

ResultT = TypeVar("ResultT")
TRIES = 6
"""The tries of a call that raises, while the service is up."""
_TRIES_IF_NOT_RAISED = 2
"""The tries of one that hangs, crashes, runs out of memory or returns no score."""
_FIRST_WAIT_S = 0.1
_LONGEST_WAIT_S = 5
_WINDOW = 128
_SMALLEST_WINDOW = 32


class KeepsFailing(CallFailed):
    """A call failed in all of its tries while another worked, so what it was given is to blame."""

    def __init__(self, last: CallFailed) -> None:
        super().__init__(last.error, last.place, last.traceback, was_cut_off=last.was_cut_off)


class Retrier:
    """Repeats the failed calls of one reward or environment. `trial` is the known-good call until one has worked."""

    def __init__(
        self, outage_s: float, trial: Callable[[], Awaitable[Any]], *, what: str = "reward", tries: int = TRIES
    ) -> None:
        self._what = what
        self._tries = tries
        self._outage_s = outage_s
        self._known_good = trial
        self._best_score = -math.inf
        self._known_up_since = 0.0
        """When the last check that passed was begun."""
        self._failed_checks = 0
        self._checking = asyncio.Lock()
        self.outage: str | None = None
        """What the known-good call fails with, while the others wait."""

    def note_success(self, call: Callable[[], Awaitable[Any]], score: float) -> None:
        """Keep the call with the best score as the known-good one. A poor answer may never reach the service."""
        if score >= self._best_score:
            self._best_score = score
            self._known_good = call

    async def wait_out_outage(self) -> None:
        """Add no load to a service that is down. Until a call has worked, it may only be the trial's row that fails."""
        if self.outage and self._best_score > -math.inf:
            await self._wait_until_up()

    async def call(self, attempt: Callable[[], Awaitable[ResultT]]) -> ResultT:
        await self.wait_out_outage()
        try:
            return await attempt()
        except CallFailed as failure:
            return await self.repeat(attempt, failure)

    async def repeat(self, attempt: Callable[[], Awaitable[ResultT]], failure: CallFailed) -> ResultT:
        """Try again what has failed once. Raises KeepsFailing, or CallFailed if it cannot tell whose fault that is."""
        if failure.was_raised and not self._outage_s:
            raise failure
        failures = 1
        while True:
            failed_checks = self._failed_checks
            tries = self._tries if failure.was_raised else _TRIES_IF_NOT_RAISED
            if failures < tries:
                await asyncio.sleep(_FIRST_WAIT_S * 2 ** (failures - 1) * random.uniform(0.5, 1.5))
            # The service is checked on both sides of the last try, so that an outage cannot pass for a bad answer.
            if failures >= tries - 1 or self.outage:
                await self._wait_until_up()
            if self._failed_checks > failed_checks:
                failures = 0
            if failures >= tries:
                raise KeepsFailing(failure)
            try:
                return await attempt()
            except CallFailed as again:
                failure = again
                failures += 1

    async def _wait_until_up(self) -> None:
        """Wait until the known-good call has passed, in a check that began after now."""
        since = time.monotonic()
        async with self._checking:
            wait = _FIRST_WAIT_S
            while self._known_up_since <= since:
                begun = time.monotonic()
                try:
                    await self._known_good()
                    self._known_up_since = begun
                    self.outage = None
                except CallFailed as failure:
                    self._note_outage(failure, time.monotonic() - since)
                    await asyncio.sleep(wait)
                    wait = min(2 * wait, _LONGEST_WAIT_S)

    def _note_outage(self, failure: CallFailed, seconds: float) -> None:
        if not self._outage_s:
            raise failure
        self._failed_checks += 1
        self.outage = failure.error
        if seconds > self._outage_s:
            raise YetoError(
                f"The {self._what} failed in every call for rollout.reward_outage_s, {self._outage_s:g} s. "
                f"The last time:\n{failure.traceback}{failure.error}"
            ) from None


@dataclass
class _Outcome:
    is_known: bool = False
    failure: CallFailed | None = None


class FailureWindow:
    """Stops the run when code fails so often that the code is at fault, and not the answers.

    Calls count in the order in which they began. Those that fail end last, and would otherwise fill the window.
    """

    def __init__(self, what: str, job: Job, samplers: int = 1) -> None:
        self._what = what
        # A short run could end before it had filled the whole window.
        answers = job.steps * job.rollout.prompts_per_step * job.rollout.answers_per_prompt // samplers
        self._size = min(_WINDOW, max(_SMALLEST_WINDOW, answers))
        self._running: deque[_Outcome] = deque()
        self._recent: deque[CallFailed | None] = deque(maxlen=self._size)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        outcome = _Outcome()
        self._running.append(outcome)
        try:
            yield
        except CallFailed as failure:
            outcome.failure = failure
            raise
        finally:
            outcome.is_known = True
            while self._running and self._running[0].is_known:
                self._add(self._running.popleft().failure)

    def _add(self, last: CallFailed | None) -> None:
        self._recent.append(last)
        if last is None:
            return
        failures = [failure for failure in self._recent if failure]
        # A young policy may well loop in most of its answers, and the others still teach it not to.
        errors = sum(not failure.was_cut_off for failure in failures)
        if errors > self._size // 2 or len(failures) == self._size:
            raise YetoError(
                f"The {self._what} failed in {len(failures)} of its last {len(self._recent)} calls. The last time:\n"
                f"{last.traceback}{last.error}"
            ) from None
