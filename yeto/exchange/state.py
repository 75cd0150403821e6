"""A run's state: a pure fold over its journal."""

from pydantic import Field

from yeto.exchange.entries import Damaged, Drop, End, Entry, Grant, Grants, Launch, Released, Start, Step, Trained
from yeto.exchange.records import Record


def shard_name(sampler: str, incarnation: int) -> str:
    return f"{sampler}/{incarnation:010d}"


class RunState(Record):
    """Never changed in place, so threads can share one. Its size does not grow with the number of steps."""

    entries: int = 0
    launch: Launch | None = None
    launch_number: int = -1
    end: End | None = None
    incarnations: dict[str, int] = Field(default_factory=dict)
    """Of the islands that have started since the last launch."""
    starts: dict[str, int] = Field(default_factory=dict)
    open: dict[int, Grant] = Field(default_factory=dict)
    """Prompts that are granted, and neither trained nor dropped."""
    next_prompt: int = 0
    dropped: int = 0
    positions: dict[str, int] = Field(default_factory=dict)
    entered_steps: int = 0
    trained_steps: int = 0
    releases: dict[str, Released] = Field(default_factory=dict)
    damaged: dict[str, Damaged] = Field(default_factory=dict)

    @property
    def spec(self) -> Launch:
        assert self.launch is not None, "a journal begins with a launch"
        return self.launch

    @property
    def released_step(self) -> int | None:
        """The newest step that every stream has."""
        steps = [self.releases[format].step for format in self.spec.formats if format in self.releases]
        return min(steps) if len(steps) == len(self.spec.formats) else None

    def is_current(self, island: str, incarnation: int) -> bool:
        return self.end is None and self.incarnations.get(island) == incarnation

    def _open_without(self, prompts: set[int]) -> dict[int, Grant]:
        return {prompt: grant for prompt, grant in self.open.items() if prompt not in prompts}

    def after(self, entry: Entry) -> "RunState":
        changes: dict[str, object]
        match entry:
            case Launch():
                changes = {"launch": entry, "launch_number": self.entries, "end": None, "incarnations": {}}
            case Start(island=name):
                island = self.spec.island(name)
                samplers = map(island.sampler_name, island.cards) if island.role == "sampler" else ()
                changes = {
                    "incarnations": self.incarnations | {name: self.entries},
                    "starts": self.starts | {name: self.starts.get(name, 0) + 1},
                    "positions": self.positions | {shard_name(sampler, self.entries): 0 for sampler in samplers},
                }
            case Grants(grants=grants):
                changes = {
                    "open": self.open | {grant.prompt: grant for grant in grants},
                    "next_prompt": max([self.next_prompt, *(grant.prompt + 1 for grant in grants)]),
                }
            case Step():
                changes = {
                    "open": self._open_without({group.prompt for group in entry.groups}),
                    "positions": self.positions | entry.positions,
                    "entered_steps": entry.step,
                }
            case Drop(reasons=reasons):
                changes = {"open": self._open_without(set(reasons)), "dropped": self.dropped + len(reasons)}
            case Released(format=format):
                changes = {"releases": self.releases | {format: entry}}
            case Damaged(format=format):
                changes = {"damaged": self.damaged | {format: entry}}
            case Trained(step=step):
                changes = {"trained_steps": step}
            case End():
                changes = {"end": entry}
        return self.model_copy(update={**changes, "entries": self.entries + 1})

    @property
    def needs_full_release(self) -> bool:
        """Whether some sampler is stuck on the newest release of its stream."""
        return any(self.releases[format].key == report.key for format, report in self.damaged.items())
