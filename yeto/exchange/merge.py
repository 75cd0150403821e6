"""Merges the samplers' shards into steps. It keeps each shard's order, and reads no clock and no store."""

from dataclasses import dataclass

from yeto.exchange.entries import Drop, GroupPlace, Step
from yeto.exchange.samples import Group
from yeto.exchange.state import RunState


@dataclass(frozen=True)
class Arrival:
    place: GroupPlace
    group: Group


class Merge:
    """Built afresh from the journal's read positions, it neither skips a group nor repeats one."""

    def __init__(self) -> None:
        self._read: dict[str, int] = {}
        self.waiting: dict[int, Arrival] = {}
        self._unusable: dict[int, tuple[GroupPlace, str]] = {}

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
        reason = group.dropped or fault
        if reason:
            self._unusable[group.prompt] = place, reason
        else:
            self._unusable.pop(group.prompt, None)
            self.waiting[group.prompt] = Arrival(place, group)

    def reject(self, prompt: int, reason: str) -> None:
        """For a group that waits, and has turned out to be unusable."""
        if prompt in self.waiting:
            self._unusable[prompt] = self.waiting.pop(prompt).place, reason

    def forget_closed(self, state: RunState) -> None:
        self.waiting = {prompt: arrival for prompt, arrival in self.waiting.items() if prompt in state.open}
        self._unusable = {prompt: unusable for prompt, unusable in self._unusable.items() if prompt in state.open}

    def drops(self, state: RunState) -> Drop | None:
        """What can't be trained by the next step, or by any later one."""
        self.forget_closed(state)
        limit = state.spec.job.rollout.max_age
        reasons = {prompt: reason for prompt, (_, reason) in self._unusable.items()}
        for prompt, arrival in self.waiting.items():
            age = state.entered_steps - arrival.group.oldest_release
            if age > limit:
                reasons[prompt] = f"its release is {age} steps old, and rollout.max_age is {limit}"
        return Drop(reasons=reasons) if reasons else None

    def step(self, state: RunState, lr: float) -> Step | None:
        """The next step, once enough groups wait and every drop is in the journal."""
        wanted = state.spec.job.rollout.prompts_per_step
        if self.drops(state) or len(self.waiting) < wanted:
            return None
        places = [arrival.place for arrival in self.waiting.values()]
        positions = dict(self._read)
        for left in reversed(places[wanted:]):
            positions[left.shard] = min(positions[left.shard], left.position)
        moved = {shard: position for shard, position in positions.items() if position != state.positions[shard]}
        return Step(step=state.entered_steps + 1, lr=lr, groups=places[:wanted], positions=moved)
