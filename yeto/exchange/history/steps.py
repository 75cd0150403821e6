"""A step's answers and rewards, without the tokens, log-probs and routes that only a replay needs."""

from typing import Any

import zstandard
from pydantic import Field

from yeto.config.algorithm import AlgorithmConfig
from yeto.exchange.records import Malformed, Part, Record, decode
from yeto.exchange.run import Run
from yeto.exchange.samples import ChatEntry

_LEVEL = 6
_WINDOW_LOG = 24
"""A group's answers and their chats repeat each other, and may lie megabytes apart."""


class KeptAnswer(Part):
    text: str
    """As the reward got it."""
    reward: float
    episode_reward: float
    """The part of `reward` that an environment or a harness gave. The rest is the reward function's."""
    has_harness_score: bool = False
    """Whether a harness scored it, so that the job's reward was not called."""
    penalty: float
    """The overlong penalty, which was added to `reward` before the advantages were computed."""
    advantage: float
    length: int
    """In tokens, with what its tools and its environment returned."""
    sampled_tokens: int
    truncated: bool
    tool_turns: int = 0
    extras: dict[str, float] = Field(default_factory=dict)
    turn_rewards: list[float] = Field(default_factory=list)
    chat: list[ChatEntry] = Field(default_factory=list)
    opening: list[dict[str, Any]] | None = None
    failure: str | None = None
    """Why it has rollout.failure_reward."""
    incident: str | None = None


class KeptGroup(Part):
    prompt: int
    row: int
    """From 0, as `StoredRows` takes it."""
    data_source: str
    island: str
    answers: list[KeptAnswer]


class StepHistory(Record):
    step: int
    algorithm: AlgorithmConfig
    """The settings with which its advantages were computed."""
    groups: list[KeptGroup]


def history_folder(run: Run) -> str:
    return f"{run.folder}/history"


def history_key(run: Run, step: int) -> str:
    return f"{history_folder(run)}/{step:010d}"


def write_compressed(run: Run, key: str, record: Record) -> None:
    settings = zstandard.ZstdCompressionParameters.from_level(_LEVEL, window_log=_WINDOW_LOG, enable_ldm=True)
    run.store.put(key, zstandard.ZstdCompressor(compression_params=settings).compress(record.encode()))


def decompressed(run: Run, key: str) -> bytes | None:
    """None if the object is missing."""
    data = run.store.get(key)
    if data is None:
        return None
    try:
        # As a stream, since a damaged header could claim any size.
        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    except zstandard.ZstdError:
        raise Malformed(key, "is not valid zstd.") from None


def read_step_history(run: Run, step: int) -> StepHistory | None:
    key = history_key(run, step)
    data = decompressed(run, key)
    return None if data is None else decode(StepHistory, data, key)


def kept_steps(run: Run) -> list[int]:
    """The steps whose history is in the store, in order."""
    names = (listed.key.rpartition("/")[2] for listed in run.store.objects(history_folder(run)))
    return [int(name) for name in names if name.isdecimal()]
