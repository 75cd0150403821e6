"""The ways in which a trainer's ranks can share a model and a micro-batch."""

import math
from collections.abc import Iterator
from typing import Any

from yeto.config.job import Job
from yeto.config.nodes import Island
from yeto.families import expert_count, modes_off
from yeto.families.attention import attention_sizes
from yeto.plan.trainer.memory import TrainerModel
from yeto.plan.trainer.pipeline import PipelineModel

_MOST_SEQUENCE_RANKS = 64


def ranks_on(island: Island, nodes: int) -> int:
    """On its first `nodes` nodes, and beyond those on more of its smallest."""
    counts = [len(member.cards) for member in island.working[:nodes]]
    return sum(counts) + min(counts) * (nodes - len(counts))


def steady_divisor(island: Island, nodes: int) -> int:
    """The largest number that divides the ranks, also once any spare has taken any node's place."""
    spares = [len(member.cards) for member in island.members if member.node.spare]
    changes = [spare - len(member.cards) for spare in spares for member in island.working]
    return math.gcd(ranks_on(island, nodes), *changes)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def sequence_sizes(config: dict[str, Any], ranks: int) -> list[int]:
    if "shared_prompts" in modes_off(config):  # that check shows that tokens meet only in yeto's own attention
        return [1]
    common = math.gcd(ranks, *attention_sizes(config).head_counts)
    return [size for size in _divisors(common) if size <= _MOST_SEQUENCE_RANKS]


def expert_sizes(config: dict[str, Any], job: Job, ranks: int) -> list[int]:
    if "expert_parallel" in modes_off(config):
        return [1]
    return _divisors(math.gcd(expert_count(config) or 1, ranks, job.trainer.shard_ranks or 0))


def _fixed_group(model: TrainerModel) -> int:
    """What the sizes that the job sets demand that a stage's ranks are a multiple of."""
    keys = {"shard_ranks", "sequence_parallel", "expert_parallel"} - model.open_keys
    return math.lcm(*(getattr(model.job.trainer, key) or 1 for key in keys))


def fixed_multiple(model: TrainerModel) -> int:
    """The same, of all ranks."""
    return _fixed_group(model) * (1 if "pipeline_parallel" in model.open_keys else model.job.trainer.stages)


def _stagings(model: TrainerModel, divisor: int) -> list[TrainerModel]:
    if not isinstance(model, PipelineModel):
        return [model]
    if "pipeline_parallel" not in model.open_keys:
        return [model.in_stages(model.job.trainer.stages)]
    room = divisor // math.gcd(divisor, _fixed_group(model))
    return [model.in_stages(stages) for stages in _divisors(room) if stages <= model.most_stages]


def layouts(model: TrainerModel, divisor: int) -> Iterator[TrainerModel]:
    """The model with each choice of the parallel sizes that its job leaves open. They all divide `divisor`."""
    for staged in _stagings(model, divisor):
        settings = staged.job.trainer
        in_a_stage = divisor // math.gcd(divisor, settings.stages)
        sequences = [settings.sequence_parallel]
        if "sequence_parallel" in model.open_keys:
            sequences = sequence_sizes(model.config, in_a_stage)
        experts = [settings.expert_parallel or 1]
        if "expert_parallel" in model.open_keys:
            experts = expert_sizes(model.config, model.job, in_a_stage)
        for sequence_ranks in sequences:
            for expert_ranks in experts:
                yield staged.with_settings(sequence_parallel=sequence_ranks, expert_parallel=expert_ranks)
