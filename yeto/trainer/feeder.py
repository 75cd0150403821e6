"""The first rank's thread that reads the shards, enters drops, and keeps the samplers in grants."""

import logging
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

from yeto.errors import YetoError
from yeto.exchange.entries import Drop, Step
from yeto.exchange.grants import next_grants
from yeto.exchange.journal import FencedJournal
from yeto.exchange.merge import Merge
from yeto.exchange.records import Malformed, read
from yeto.exchange.samples import Group
from yeto.exchange.state import RunState
from yeto.trainer.schedule import learning_rate

log = logging.getLogger(__name__)
_SPEED_WINDOW = 64
_MIN_DROPS_IN_A_ROW = 64


class Feeder:
    def __init__(self, journal: FencedJournal, vocabulary: int) -> None:
        self.journal, self.vocabulary = journal, vocabulary
        self._merge, self._lock = Merge(), threading.Lock()
        self._seconds: dict[str, deque[float]] = {}
        self._drained: set[str] = set()
        self._drops_in_a_row: list[str] = []
        self._readers = ThreadPoolExecutor(16)
        self._thread = ThreadPoolExecutor(1).submit(self._feed_forever)

    def next_step(self) -> tuple[Step, list[Group]] | None:
        """Enter the next step, if its groups have arrived."""
        if self._thread.done():
            self._thread.result()
        with self._lock:
            state = self.journal.state
            job = state.spec.job
            step = self._merge.step(state, learning_rate(job.optimizer, state.entered_steps + 1, job.steps))
            if step is None:
                return None
            self.journal.append(lambda _: step)
            return step, [self._merge.waiting[place.prompt].group for place in step.groups]

    def _feed_forever(self) -> None:
        while True:
            state = self.journal.refresh()
            shards = [shard for shard in state.positions if shard not in self._drained]
            arrived = sum(self._readers.map(self._read_shard, shards))
            with self._lock:
                self.journal.append(self._drops)
                speeds = {sampler: len(times) / max(sum(times), 1e-3) for sampler, times in self._seconds.items()}
                self.journal.append(lambda state: next_grants(state, self._merge.delivered, speeds))  # noqa: B023
            if not arrived:
                time.sleep(self.journal.run.store.poll_seconds)

    def _read_shard(self, shard: str) -> int:
        """Asks for the one key that comes next, so a poll costs the same at any step."""
        run, count = self.journal.run, 0
        superseded = int(shard.rpartition("/")[2]) not in self.journal.state.incarnations.values()
        while True:
            key = run.sample_key(shard, self._merge.next_position(self.journal.state, shard))
            try:
                group = read(Group, run.store, key)
            except Malformed as refusal:
                raise YetoError(f"The sample {refusal} Delete that key, and launch the run again.") from None
            if group is None:
                self._drained |= {shard} if superseded else set()
                return count
            count += 1
            with self._lock:
                self._merge.receive(self.journal.state, shard, group, self._fault(group, key))
                if group.answers:
                    self._drops_in_a_row.clear()
                    self._seconds.setdefault(shard.rpartition("/")[0], deque(maxlen=_SPEED_WINDOW)).append(
                        group.seconds
                    )

    def _fault(self, group: Group, key: str) -> str | None:
        if len(group.answers) != self.journal.state.spec.job.rollout.answers_per_prompt or not group.prompt_tokens:
            return f"{key} is not a whole group"
        highest = max(max(tokens) for tokens in (group.prompt_tokens, *(answer.tokens for answer in group.answers)))
        return f"{key} holds the token {highest}, which the model lacks" if highest >= self.vocabulary else None

    def _drops(self, state: RunState) -> Drop | None:
        """A run whose every prompt is dropped would otherwise turn for ever."""
        if len(self._drops_in_a_row) >= max(_MIN_DROPS_IN_A_ROW, 4 * state.spec.job.rollout.prompts_per_step):
            commonest = Counter(reason.partition(": ")[2] or reason for reason in self._drops_in_a_row).most_common(1)[
                0
            ][0]
            raise YetoError(
                f"The last {len(self._drops_in_a_row)} prompts were all dropped, most often because {commonest}"
            )
        drop = self._merge.drops(state)
        for reason in drop.reasons.values() if drop else ():
            log.warning("dropping %s", reason)
            self._drops_in_a_row.append(reason)
        return drop
