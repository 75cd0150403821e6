"""The models of the back end that a job names. Megatron is imported only for a job that uses it."""

from collections.abc import Callable

from yeto.config.job import Job
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.fsdp2.model import ShardedModel
from yeto.trainer.backends.fsdp2.policy import Policy
from yeto.trainer.backends.masters import TrainedWeights
from yeto.trainer.backends.megatron.model import PipelinedModel
from yeto.trainer.backends.megatron.policy import PipelinedPolicy
from yeto.trainer.backends.shards import ShardedWeights
from yeto.trainer.ranks import Ranks


def trained_model(
    source: Source, grid: Layout | None, job: Job, ranks: Ranks, report_progress: Callable[[], object] = lambda: None
) -> TrainedWeights:
    kind = PipelinedPolicy if job.trainer.backend == "megatron" else Policy
    return kind(source, grid, job, ranks, report_progress=report_progress)


def frozen_model(
    source: Source, job: Job, ranks: Ranks, report_progress: Callable[[], object] = lambda: None
) -> ShardedWeights:
    kind = PipelinedModel if job.trainer.backend == "megatron" else ShardedModel
    return kind(source, job, ranks, frozen=True, report_progress=report_progress)
