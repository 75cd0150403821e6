"""The first rank's thread that reads the shards, appends drops, and keeps the samplers supplied with grants."""

import functools
import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from yeto.algorithms.advantages import advantages_of_step, shaped_rewards
from yeto.config.algorithm import AlgorithmConfig
from yeto.controller.background import Background
from yeto.controller.grants import next_grants
from yeto.controller.merge import Merge
from yeto.controller.schedule import learning_rate
from yeto.controller.scorers.teacher import TeacherScoreReader
from yeto.controller.sources import GroupSource
from yeto.controller.speeds import Speeds
from yeto.errors import YetoError
from yeto.exchange.held_groups import read_held_groups
from yeto.exchange.journal.entries import FILTERED, Step
from yeto.exchange.journal.journal import FencedJournal
from yeto.exchange.journal.state import incarnation_of
from yeto.exchange.records import Malformed, decode
from yeto.exchange.releases.manifest import digest_of
from yeto.exchange.routes import Routes
from yeto.exchange.samples import Group, OwnPrompt, TokenSequence
from yeto.families import config_number, expert_count
from yeto.families.base import ModelConfig
from yeto.tasks.workers.own_algorithm import OwnAdvantage

log = logging.getLogger(__name__)
_MIN_DROPS_IN_A_ROW = 64
_FILTERED_WEIGHT = 0.1
"""A filtered group is no fault, so it takes ten times as many to fail the run."""
_IDLE_POLL_EVERY = 20
"""A shard whose sampler owes nothing is looked at in one poll of so many."""


def filter_reason(group: Group, settings: AlgorithmConfig) -> str | None:
    """Why algorithm.filter_groups drops it. The overlong penalty would keep wrong answers alive, and is left out."""
    scored = [answer for answer in group.answers if not answer.failure]
    metric = settings.filter_metric
    scores = {answer.extras.get(metric) if metric else answer.reward for answer in scored}
    if None in scores:
        raise YetoError(f"The reward returns no {metric!r}. Correct algorithm.filter_metric.")
    failure_stands_out = len(scored) < len(group.answers) and len({each.reward for each in group.answers}) > 1
    return FILTERED if settings.filter_groups and len(scores) <= 1 and not failure_stands_out else None


class SampleCollector(Background):
    def __init__(
        self,
        journal: FencedJournal,
        vocabulary: int,
        image_token: int | None = None,
        config: ModelConfig | None = None,
        places: Mapping[str, str] | None = None,
        group_maker: GroupSource | None = None,
    ) -> None:
        super().__init__()
        job = journal.state.spec.job
        self._own_advantage = OwnAdvantage(job, places or {}) if job.algorithm.advantage else None
        self._group_maker = group_maker
        self.journal = journal
        self.vocabulary = vocabulary
        self.image_token = image_token
        self._config = config or {}
        self._merge = Merge()
        self._speeds = Speeds()
        self._lock = threading.Lock()
        self._drained: set[str] = set()
        self._drops_in_a_row: list[str] = []
        self._readers = ThreadPoolExecutor(16)
        self._polls = 0
        self._next_look_at_held = 0.0
        self.teacher = TeacherScoreReader(journal.run) if journal.state.spec.has_teacher_island else None
        self.awaits_teacher = False

    def collect_forever(self) -> None:
        while True:
            if not self.poll():
                time.sleep(self.journal.run.store.poll_seconds)

    def poll(self) -> int:
        """Returns the number of groups that arrived, or that it has made for the next poll."""
        state = self.journal.refresh()
        with self._lock:
            delivered = self._merge.delivered
        owing = {grant.sampler for grant in state.open.values() if grant.prompt not in delivered}
        everyone = self._polls % _IDLE_POLL_EVERY == 0
        self._polls = self._polls + 1
        shards = [
            shard
            for shard in state.positions
            if shard not in self._drained and (everyone or shard.rpartition("/")[0] in owing)
        ]
        arrived = sum(self._readers.map(self._read_shard, shards))
        refusals = self._poll_teacher()
        with self._lock:
            for prompt, reason in refusals.items():
                self._merge.reject(prompt, reason)
            self._append_drops()
            delivered = self._merge.delivered
            speeds = self._speeds.groups_per_second
            stalled = self._speeds.stalled(self.journal.state, delivered, time.monotonic())
            self.journal.append(lambda state: next_grants(state, delivered, speeds, stalled))
        maker = self._group_maker
        if maker:
            arrived += maker.write_missing(delivered, self._merge.next_position(self.journal.state, maker.shard))
        return arrived

    def _poll_teacher(self) -> dict[int, str]:
        with self._lock:
            waiting = [arrival.place for arrival in self._merge.waiting.values()]
        return self.teacher.poll(waiting) if self.teacher else {}

    def next_step(self) -> tuple[Step, list[Group]] | None:
        """Append the next step, if its groups have arrived."""
        self.check()
        with self._lock:
            state = self.journal.state
            job = state.spec.job
            step = self._merge.step(state, learning_rate(job.optimizer, state.entered_steps + 1, job.steps))
            teacher = self.teacher
            self.awaits_teacher = bool(step and teacher and (not teacher.has_scored(step) or teacher.refuses(step)))
            if step is None or self.awaits_teacher or self._awaits_held_group():
                return None
            groups = [self._merge.waiting[place.prompt].group for place in step.groups]
            if teacher:
                groups = teacher.added_to(groups, step)
            if self._own_advantage:
                advantages = self._own_advantage([shaped_rewards(group, job) for group in groups])
            else:
                advantages = advantages_of_step(groups, job)
            complete_step = step.model_copy(update={"advantages": advantages})
            self.journal.append(lambda _: complete_step)
            self._drops_in_a_row.clear()
            return complete_step, groups

    def _awaits_held_group(self) -> bool:
        """Whether the next step is the last chance for a group that a reward or an environment still holds up."""
        if time.monotonic() < self._next_look_at_held:
            return True
        state = self.journal.state
        oldest_usable = state.entered_steps - state.spec.job.rollout.max_age
        delivered = self._merge.delivered
        late = {
            grant.sampler
            for grant in state.open.values()
            if grant.prompt not in delivered and grant.oldest_release <= oldest_usable
        }
        live = [shard for shard in state.positions if incarnation_of(shard) in state.incarnations.values()]
        shards = [shard for shard in live if shard.rpartition("/")[0] in late]
        with ThreadPoolExecutor(16) as readers:  # the usual readers may be waiting for the lock
            notices = list(readers.map(functools.partial(read_held_groups, self.journal.run), shards))
        for shard, held in zip(shards, notices, strict=True):
            is_unread = held is not None and held.position > self._merge.next_position(state, shard)
            if held and (held.oldest_release == oldest_usable or is_unread):
                self._next_look_at_held = time.monotonic() + self.journal.run.store.poll_seconds
                return True
        return False

    def _read_shard(self, shard: str) -> int:
        """Asks for the one key that comes next, so a poll costs the same at any step."""
        run = self.journal.run
        count = 0
        superseded = incarnation_of(shard) not in self.journal.state.incarnations.values()
        while True:
            key = run.sample_key(shard, self._merge.next_position(self.journal.state, shard))
            data = run.store.get(key)
            group = None if data is None else self._decoded(data, key)
            if data is None or group is None:
                if superseded:
                    self._drained.add(shard)
                return count
            count += 1
            settings = self.journal.state.spec.job.algorithm
            fault = group.dropped or self._fault(group, key) or filter_reason(group, settings)
            with self._lock:
                self._merge.receive(self.journal.state, shard, group, fault, digest_of(data))
                self._speeds.heard(shard.rpartition("/")[0], group.seconds if group.answers else None, time.monotonic())
                if not fault:
                    self._drops_in_a_row.clear()

    def _decoded(self, data: bytes, key: str) -> Group | None:
        """No step has taken a damaged group yet. Once it is gone, a sampler answers its prompt again."""
        try:
            return decode(Group, data, key)
        except Malformed as damage:
            log.warning("discarding a sample: %s", damage)
            self.journal.run.store.delete(key)
            return None

    def _fault(self, group: Group, key: str) -> str | None:
        if len(group.answers) != self.journal.state.spec.job.rollout.answers_per_prompt or not group.prompt_tokens:
            return f"{key} is not a whole group"
        sequences = group.sequences
        prompts = [sequence.prompt for sequence in sequences if sequence.prompt]
        for sequence in sequences:
            images = sequence.prompt.images if sequence.prompt else group.images
            if images and self.image_token in sequence.tokens:
                return f"row {group.row + 1}: an answer holds the token that stands for an image"
        parts: list[TokenSequence | OwnPrompt] = [*sequences, *prompts]
        all_routes = [group.prompt_routes, *(part.routes for part in parts)]
        if not all(map(self._fits_the_model, filter(None, all_routes))):
            return f"{key} holds routes that do not fit the model's layers and experts"
        highest = max(max(tokens) for tokens in (group.prompt_tokens, *(part.tokens for part in parts)))
        return f"{key} holds the token {highest}, which the model lacks" if highest >= self.vocabulary else None

    def _fits_the_model(self, routes: Routes) -> bool:
        shape = [config_number(self._config, name) for name in ("num_hidden_layers", "num_experts_per_tok")]
        return [routes.layers, routes.per_token] == shape and routes.highest < expert_count(self._config)

    def _append_drops(self) -> None:
        """A run whose every prompt is dropped would otherwise turn for ever."""
        drop = self._merge.drops(self.journal.state)
        if not drop:
            return
        self.journal.append(lambda _: drop)
        self._merge.forget_closed(self.journal.state)
        for reason in drop.reasons.values():
            if reason != FILTERED:
                log.warning("dropping %s", reason)
            self._drops_in_a_row.append(re.sub(r"^row \d+: ", "", reason))
        weight = sum(_FILTERED_WEIGHT if reason == FILTERED else 1 for reason in self._drops_in_a_row)
        if weight >= max(_MIN_DROPS_IN_A_ROW, 4 * self.journal.state.spec.job.rollout.prompts_per_step):
            [(commonest, _)] = Counter(self._drops_in_a_row).most_common(1)
            raise YetoError(
                f"The last {len(self._drops_in_a_row)} prompts were all dropped, most often because {commonest}"
            )
