"""A run's state: a pure fold over its journal."""

from pydantic import Field

from yeto.config.inventory_file import SERVED_ROLES
from yeto.config.sections.types import Format
from yeto.exchange.journal.entries import (
    Damaged,
    End,
    Entry,
    Exclude,
    Fault,
    Readmit,
    Released,
    Start,
    Stopping,
    Trained,
    Validated,
    ValidationPart,
)
from yeto.exchange.journal.launch import Checkpointed, Launch, Origin
from yeto.exchange.journal.steps import Drop, Grant, Grants, Step
from yeto.exchange.records import Record


def shard_name(sampler: str, incarnation: int) -> str:
    return f"{sampler}/{incarnation:010d}"


def incarnation_of(shard: str) -> int:
    return int(shard.rpartition("/")[2])


def _inherited(origin: Origin, launch: Launch) -> dict[str, object]:
    """The state that a branch begins with.

    The origin's open prompts belong to no sampler, so they are granted again first.
    """
    step = origin.checkpoint.step
    used_prompts = origin.next_prompt - len(origin.open)
    unknown = {prompt: Grant(prompt=prompt, epoch=0, row=0, sampler="", oldest_release=0) for prompt in origin.open}
    known = {prompt: grant.model_copy(update={"sampler": ""}) for prompt, grant in origin.open_grants.items()}
    return {
        "entered_steps": step,
        "trained_steps": step,
        "pruned_step": step,
        "next_prompt": origin.next_prompt,
        "open": unknown | known,
        "draws": origin.draws,
        "inherited_surplus": used_prompts - step * launch.job.rollout.prompts_per_step,
    }


class RunState(Record):
    """All that the journal's entries come to.

    A state is never changed in place, so threads can share one. Its size does not grow with the number of steps.
    """

    entries: int = 0
    launch: Launch | None = None
    launch_number: int = -1
    stopping: End | None = None
    """How the run will end, once the trainer has saved a last checkpoint."""
    end: End | None = None
    agents: dict[str, int] = Field(default_factory=dict)
    """For each node, the launch that started its agent."""
    excluded: dict[str, Exclude] = Field(default_factory=dict)
    incarnations: dict[str, int] = Field(default_factory=dict)
    placements: dict[str, list[str]] = Field(default_factory=dict)
    """The nodes that each started island runs on."""
    starts: dict[str, int] = Field(default_factory=dict)
    """Each island's first, and its restarts."""
    failures: dict[str, int] = Field(default_factory=dict)
    """Each island's, since it last made progress."""
    last_fault: Fault | None = None
    open: dict[int, Grant] = Field(default_factory=dict)
    """Prompts that are granted, and neither trained nor dropped."""
    next_prompt: int = 0
    draws: dict[str, int] = Field(default_factory=dict)
    """By weighted source, the rows drawn."""
    credit: dict[str, float] = Field(default_factory=dict)
    """By weighted source, the part of a group that it is owed."""
    dropped: int = 0
    drops_since_step: dict[str, int] = Field(default_factory=dict)
    positions: dict[str, int] = Field(default_factory=dict)
    entered_steps: int = 0
    step_entry: int = 0
    """The number of the last step's entry."""
    trained_steps: int = 0
    releases: dict[str, Released] = Field(default_factory=dict)
    damaged: dict[str, Damaged] = Field(default_factory=dict)
    checkpoints: list[Checkpointed] = Field(default_factory=list)
    """Those that are kept, oldest first."""
    validations: list[ValidationPart] = Field(default_factory=list)
    """Those that are still to do."""
    last_validations: dict[str, int] = Field(default_factory=dict)
    """By format, the last step for which one was opened."""
    pruned_step: int = 0
    """`covered_step` at the last launch, which may have raised checkpoint.keep."""
    has_saved: bool = True
    """Whether there was a checkpoint since the last launch. Only then has a lower checkpoint.keep removed samples."""
    inherited_surplus: int = 0
    """The prompts that the run's origin had used, less those that its steps would take at this job's batch size."""
    stops: int = 0
    """How often it has been told to stop. A launch that sees this rise does not start."""

    @property
    def spec(self) -> Launch:
        assert self.launch is not None, "a journal begins with a launch"
        return self.launch

    @property
    def released_step(self) -> int | None:
        """The newest step that every stream has. A run without samplers waits for none."""
        if not self.spec.job.method.has_samplers:
            return self.entered_steps
        steps = [self.releases[format].step for format in self.spec.formats if format in self.releases]
        return min(steps) if len(steps) == len(self.spec.formats) else None

    @property
    def saved_step(self) -> int:
        return self.checkpoints[-1].step if self.checkpoints else 0

    @property
    def covered_step(self) -> int:
        """The samples up to this step may be gone. While it is 0, the base model is a fallback for the checkpoints."""
        is_pruning = self.has_saved and len(self.checkpoints) >= self.spec.job.checkpoint.keep
        return max(self.pruned_step, self.checkpoints[0].step if is_pruning else 0)

    @property
    def own_steps(self) -> range:
        """The completed steps, without those that came before its origin."""
        return range(self.spec.first_step, self.trained_steps + 1)

    @property
    def needs_full_release(self) -> bool:
        """Whether some sampler is stuck on the newest release of its stream."""
        reports = [report for report in self.damaged.values() if report.format in self.spec.formats]
        return any(self.releases[report.format].key == report.key for report in reports)

    def nodes_of(self, island: str) -> list[str]:
        """The nodes on which the island runs, or will."""
        return self.placements.get(island, self.spec.island(island).usual_nodes)

    @property
    def cards(self) -> int:
        """The number of cards at work. Colocated samplers use the trainer's."""
        islands = (island for island in self.spec.islands if not island.takes_turns)
        return sum(island.cards[node] for island in islands for node in self.nodes_of(island.name))

    def samplers(self, format: Format | None = None) -> list[str]:
        islands = (island for island in self.spec.islands if format in (None, island.format))
        return [name for island in islands for name in self.spec.group_makers(island, self.nodes_of(island.name))]

    def validator_of(self, part: ValidationPart) -> str | None:
        samplers = self.samplers(part.format)
        return samplers[part.part % len(samplers)] if samplers else None

    def is_current(self, island: str, incarnation: int) -> bool:
        return self.end is None and self.incarnations.get(island) == incarnation

    def after(self, entry: Entry) -> "RunState":
        """The state that follows `entry`."""
        changes: dict[str, object]
        match entry:
            case Launch():
                changes = self._launched(entry)
            case Start():
                changes = self._started(entry)
            case Exclude(node=node):
                cleared = {name: count for name, count in self.failures.items() if node not in self.nodes_of(name)}
                changes = {"excluded": self.excluded | {node: entry}, "last_fault": entry.fault, "failures": cleared}
            case Readmit(node=node):
                changes = {"excluded": {name: exclusion for name, exclusion in self.excluded.items() if name != node}}
            case Grants(grants=grants, draws=draws):
                changes = {
                    "open": self.open | {grant.prompt: grant for grant in grants},
                    "next_prompt": max([self.next_prompt, *(grant.prompt + 1 for grant in grants)]),
                    "draws": self.draws | draws,
                }
            case Step():
                changes = self._stepped(entry)
            case Drop():
                changes = self._after_drop(entry)
            case Released(format=format):
                changes = {"releases": self.releases | {format: entry}, **self._validations_after(entry)}
            case Damaged(format=format):
                changes = {"damaged": self.damaged | {format: entry}}
            case Trained(step=step):
                changes = {"trained_steps": step, "failures": self.failures | {self.spec.trainer.name: 0}}
            case Checkpointed():
                kept = [*self.checkpoints, entry][-self.spec.job.checkpoint.keep :]
                changes = {"checkpoints": kept, "has_saved": True}
            case Validated(part=part):
                changes = {"validations": [waiting for waiting in self.validations if waiting != part]}
                if self.spec.job.method.validates_on == "trainer":  # it validates at once, and opens no parts
                    changes["last_validations"] = self.last_validations | {part.format: part.step}
            case Stopping(end=end):
                changes = {"stopping": end, "stops": self.stops + 1}
            case End():
                changes = {"end": entry, "stops": self.stops + (entry.state == "stopped" or self.end is not None)}
        return self.model_copy(update={**changes, "entries": self.entries + 1})

    def _open_without(self, prompts: set[int]) -> dict[int, Grant]:
        return {prompt: grant for prompt, grant in self.open.items() if prompt not in prompts}

    def _launched(self, launch: Launch) -> dict[str, object]:
        kept = set() if self.end or self.stopping else set(launch.kept)
        undisturbed = [
            island.name
            for island in launch.islands
            if island.name in self.placements
            and kept & island.cards.keys()
            and kept >= set(self.placements[island.name])
        ]
        inherited = _inherited(launch.origin, launch) if launch.origin and not self.launch else {}
        return {
            "pruned_step": self.covered_step if self.launch else 0,
            **inherited,
            "launch": launch,
            "has_saved": False,
            "launch_number": self.entries,
            "stopping": None,
            "end": None,
            "agents": {node: self.agents[node] if node in kept else self.entries for node in launch.nodes},
            "excluded": {},
            "damaged": {format: report for format, report in self.damaged.items() if format in launch.formats},
            "failures": {},
            "validations": [part for part in self.validations if part.format in launch.served_formats],
            "incarnations": {name: self.incarnations[name] for name in undisturbed},
            "placements": {name: self.placements[name] for name in undisturbed},
        }

    def _started(self, start: Start) -> dict[str, object]:
        name = start.island
        is_to_blame = start.fault is not None and start.fault.kind != "store"
        is_resumed = bool(self.starts.get(name)) and name not in self.placements  # a launch asked for this start
        samplers = self.spec.group_makers(self.spec.island(name), start.nodes)
        return {
            "incarnations": self.incarnations | {name: self.entries},
            "placements": self.placements | {name: start.nodes},
            "starts": self.starts | {name: self.starts.get(name, 0) + (bool(start.nodes) and not is_resumed)},
            "failures": self.failures | {name: self.failures.get(name, 0) + is_to_blame},
            "last_fault": start.fault or self.last_fault,
            "positions": self.positions | {shard_name(sampler, self.entries): 0 for sampler in samplers},
        }

    def _after_drop(self, drop: Drop) -> dict[str, object]:
        counts = {kind: self.drops_since_step.get(kind, 0) + count for kind, count in drop.kinds.items()}
        return {
            "open": self._open_without(set(drop.reasons)),
            "dropped": self.dropped + len(drop.reasons),
            "drops_since_step": self.drops_since_step | counts,
        }

    def _stepped(self, step: Step) -> dict[str, object]:
        delivering = {incarnation_of(group.shard) for group in step.groups}
        return {
            "open": self._open_without({group.prompt for group in step.groups}),
            "positions": self.positions | step.positions,
            "entered_steps": step.step,
            "credit": step.credit,
            "step_entry": self.entries,
            "drops_since_step": dict.fromkeys(self.drops_since_step, 0),
            "failures": self.failures
            | {name: 0 for name, incarnation in self.incarnations.items() if incarnation in delivering}
            | {island.name: 0 for island in self.spec.islands if island.role in SERVED_ROLES},
        }

    def _validations_after(self, release: Released) -> dict[str, object]:
        """Open a validation of the release, in a part for each of its samplers, if one is due."""
        job = self.spec.job
        format = release.format
        step = release.step
        if format not in self.spec.served_formats:
            return {}
        is_due = step in (self.spec.first_step - 1, job.steps) or job.has_passed(job.validation.every, step)
        is_for_samplers = job.validates and job.method.validates_on == "samplers"
        if not is_for_samplers or not is_due or step <= self.last_validations.get(format, -1):
            return {}
        count = len(self.samplers(format))
        parts = [ValidationPart(format=format, step=step, key=release.key, part=at, parts=count) for at in range(count)]
        return {"validations": self.validations + parts, "last_validations": self.last_validations | {format: step}}
