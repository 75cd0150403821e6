"""One task at a time, beside the training loop."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait


class Background:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self._started = 0.0

    def start(self, task: Callable[[], None]) -> None:
        self.wait()
        self._started = time.monotonic()
        self._running = self._thread.submit(task)

    def check(self) -> None:
        """Raise what the last task failed with."""
        if self._running and self._running.done():
            self.wait()

    @property
    def is_idle(self) -> bool:
        self.check()
        return self._running is None

    @property
    def busy_s(self) -> float:
        return 0.0 if self.is_idle else time.monotonic() - self._started

    def finishes_within(self, seconds: float) -> bool:
        if self._running:
            wait([self._running], seconds)
        return self.is_idle

    def wait(self) -> None:
        if self._running:
            self._running.result()
        self._running = None
