"""The journal's entries. A decision exists once it is one of these."""

from typing import Annotated, Literal

from pydantic import Field

from yeto.config.inventory_file import Role
from yeto.config.job import Format, Job
from yeto.config.nodes import slug
from yeto.exchange.records import Part, Record
from yeto.hardware.catalog import Family


class IslandSpec(Part):
    name: str
    role: Role
    family: Family
    format: Format | None
    cards: dict[str, int]
    """How many cards each of its nodes gives, in the order of their ranks."""

    def sampler_name(self, node: str) -> str:
        """Each node of a sampler island takes its own grants and writes its own shard."""
        return slug(self.name if len(self.cards) == 1 else f"{self.name}@{node}")


class Dataset(Part):
    digest: str
    rows: int


class Launch(Part):
    """Starts a run, or supersedes its earlier launch."""

    kind: Literal["launch"] = "launch"
    yeto_version: str
    job: Job
    model_identity: str
    """A hub model's commit, or the fingerprint of a folder."""
    data: Dataset
    islands: list[IslandSpec]
    formats: list[Format]
    """The release streams, smallest first. The trainer follows the first one's grid."""

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for island in self.islands for node in island.cards))

    def island(self, name: str) -> IslandSpec:
        return next(island for island in self.islands if island.name == name)


class Start(Part):
    """Its number in the journal is the island's incarnation."""

    kind: Literal["start"] = "start"
    island: str


class Grant(Part):
    prompt: int
    """Counts the run's prompts from 0, through the epochs."""
    epoch: int
    row: int
    sampler: str
    oldest_release: int


class Grants(Part):
    """A grant of a prompt that is open already replaces the older one."""

    kind: Literal["grants"] = "grants"
    grants: list[Grant]


class GroupPlace(Part):
    prompt: int
    shard: str
    position: int


class Step(Part):
    """Entered before the step runs, so that it can be replayed."""

    kind: Literal["step"] = "step"
    step: int
    lr: float
    groups: list[GroupPlace]
    positions: dict[str, int]
    """For each shard, the first position that is neither trained nor dropped."""


class Drop(Part):
    kind: Literal["drop"] = "drop"
    reasons: dict[int, str]
    """By prompt."""


class Released(Part):
    kind: Literal["release"] = "release"
    format: Format
    step: int
    key: str


class Damaged(Part):
    """A sampler could not build this release. The trainer answers with a full one."""

    kind: Literal["damaged"] = "damaged"
    format: Format
    key: str
    cause: str


class Trained(Part):
    """The step's releases and metrics are in the store."""

    kind: Literal["trained"] = "trained"
    step: int


class End(Part):
    kind: Literal["end"] = "end"
    state: Literal["finished", "failed", "stopped"]
    reason: str = ""


Entry = Launch | Start | Grants | Step | Drop | Released | Damaged | Trained | End


class JournalRecord(Record):
    nonce: str
    time: float
    """By the writer's clock. It is shown to people, and decides nothing."""
    entry: Annotated[Entry, Field(discriminator="kind")]
