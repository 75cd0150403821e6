"""The run's one order of decisions: numbered keys that can each be created once."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from yeto.errors import YetoError
from yeto.exchange.entries import End, Entry, JournalRecord, Stopping
from yeto.exchange.records import Malformed, read, require
from yeto.exchange.run import Run
from yeto.exchange.state import RunState

SNAPSHOT_EVERY = 64


class Superseded(YetoError):
    """The run has ended, or a newer incarnation has taken this one's place."""


class Journal:
    """A reader and writer of a run's journal. Threads may share it."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._lock = threading.RLock()
        self._snapshot_key = f"{run.folder}/snapshot.json"
        self.state = RunState()
        with contextlib.suppress(Malformed):  # a snapshot only saves reading
            self.state = read(RunState, run.store, self._snapshot_key) or self.state

    def refresh(self) -> RunState:
        with self._lock:
            for record in self.records(self.state.entries):
                self.state = self.state.after(record.entry)
            return self.state

    def records(self, start: int = 0) -> Iterator[JournalRecord]:
        while record := read(JournalRecord, self.run.store, self.run.journal_key(start)):
            yield record
            start += 1

    def history(self, numbers: range) -> Iterator[JournalRecord]:
        """Entries that are known to exist, read many at a time."""
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(numbers), SNAPSHOT_EVERY):
                keys = map(self.run.journal_key, numbers[start : start + SNAPSHOT_EVERY])
                yield from pool.map(lambda key: require(JournalRecord, self.run.store, key), keys)

    def append(self, decide: Callable[[RunState], Entry | None]) -> RunState:
        """Append what `decide` makes of the newest state, if anything. It is asked again whenever a rival is faster."""
        with self._lock:
            while entry := decide(state := self.refresh()):
                record = JournalRecord(nonce=uuid.uuid4().hex, time=time.time(), entry=entry)
                if self.run.store.create(self.run.journal_key(state.entries), record.encode()):
                    self.state = state.after(entry)
                    if self.state.entries % SNAPSHOT_EVERY == 0:
                        self.run.store.put(self._snapshot_key, self.state.encode())
                    break
            return self.state

    def stop(self, reason: str = "") -> RunState:
        """Let the trainer save a last checkpoint, and then end the run."""
        stopping = Stopping(end=End(state="stopped", reason=reason))
        return self.append(lambda state: None if state.end or state.stopping else stopping)

    def end(self, end: End, launch_number: int) -> RunState:
        """End that launch, unless it is over already."""
        return self.append(lambda state: end if state.end is None and state.launch_number == launch_number else None)


class FencedJournal(Journal):
    """For a worker. Once it is superseded, it can append nothing."""

    def __init__(self, run: Run, island: str, incarnation: int) -> None:
        super().__init__(run)
        self.island = island
        self.incarnation = incarnation

    def refresh(self) -> RunState:
        state = super().refresh()
        if not state.is_current(self.island, self.incarnation):
            raise Superseded(f"incarnation {self.incarnation} of {self.island} is over")
        return state
