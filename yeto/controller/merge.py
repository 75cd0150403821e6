"""Merges the samplers' shards into steps. It reads no clock and no store."""

from collections import Counter
from dataclasses import dataclass

from yeto.exchange.journal.entries import FILTERED, Drop, GroupPlace, Step
from yeto.exchange.journal.state import RunState
from yeto.exchange.samples import DropKind, Group


@dataclass(frozen=True)
class Arrival:
    place: GroupPlace
    group: Group


class Merge:
    """Built afresh from the journal's read positions, it neither skips a group nor repeats one."""

    def __init__(self) -> None:
        self._read: dict[str, int] = {}
        self.waiting: dict[int, Arrival] = {}
        self._unusable: dict[int, tuple[str, DropKind]] = {}

    def next_position(self, state: RunState, shard: str) -> int:
        return self._read.get(shard, state.positions[shard])

    @property
    def delivered(self) -> set[int]:
        return self.waiting.keys() | self._unusable.keys()

    def receive(self, state: RunState, shard: str, group: Group, fault: str | None = None, digest: str = "") -> None:
        """Take the shard's next group. The first valid one for a prompt wins."""
        place = GroupPlace(prompt=group.prompt, shard=shard, position=self.next_position(state, shard), digest=digest)
        self._read[shard] = place.position + 1
        if group.prompt not in state.open or group.prompt in self.waiting:
            return
        if group.dropped:
            self._unusable[group.prompt] = group.dropped, group.drop_kind
        elif fault:
            self._unusable[group.prompt] = fault, "filtered" if fault == FILTERED else "malformed"
        else:
            self._unusable.pop(group.prompt, None)
            self.waiting[group.prompt] = Arrival(place, group)

    def reject(self, prompt: int, reason: str) -> None:
        """For a group that waits, and that the teacher cannot score."""
        if self.waiting.pop(prompt, None):
            self._unusable[prompt] = reason, "teacher"

    def forget_closed(self, state: RunState) -> None:
        self.waiting = {prompt: arrival for prompt, arrival in self.waiting.items() if prompt in state.open}
        self._unusable = {prompt: unusable for prompt, unusable in self._unusable.items() if prompt in state.open}

    def drops(self, state: RunState) -> Drop | None:
        """What can't be trained by the next step, or by any later one."""
        self.forget_closed(state)
        limit = state.spec.job.rollout.max_age
        reasons = {prompt: reason for prompt, (reason, _) in self._unusable.items()}
        kinds = Counter[str](kind for _, kind in self._unusable.values())
        for prompt, arrival in self.waiting.items():
            age = state.entered_steps - arrival.group.oldest_release
            if age > limit:
                reasons[prompt] = f"its release is {age} steps old, and rollout.max_age is {limit}"
                kinds["age"] += 1
        return Drop(reasons=reasons, kinds=kinds) if reasons else None

    def step(self, state: RunState, lr: float) -> Step | None:
        """The next step, once enough groups wait and every drop is in the journal."""
        wanted = state.spec.job.rollout.prompts_per_step
        if self.drops(state) or len(self.waiting) < wanted:
            return None
        # Groups are taken as they arrived, but first those that would be too old for the step after this.
        oldest_usable = state.entered_steps - state.spec.job.rollout.max_age
        arrivals = sorted(self.waiting.values(), key=lambda arrival: arrival.group.oldest_release > oldest_usable)
        places = [arrival.place for arrival in arrivals]
        positions = dict(self._read)
        for left in reversed(places[wanted:]):
            positions[left.shard] = min(positions[left.shard], left.position)
        moved = {shard: position for shard, position in positions.items() if position != state.positions[shard]}
        number = state.entered_steps + 1
        return Step(step=number, lr=lr, groups=places[:wanted], positions=moved, dropped=state.drops_since_step)
