"""The models beside the policy whose log-probs an objective reads: the reference model and the teacher."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from yeto.config.job import Job
from yeto.config.methods import FrozenModel
from yeto.exchange.models.model_checks import ModelFindings
from yeto.exchange.nodes.assignment import WorkerContext
from yeto.exchange.teacher_scores import STAND_IN_TOKEN, UNKNOWN_LOGPROB
from yeto.modeling.attention.rows import on_device
from yeto.modeling.structure.own_code import load_own_code
from yeto.quant.source import Source
from yeto.trainer.backends.base import ScoringModel, score_all
from yeto.trainer.backends.factory import frozen_model
from yeto.trainer.backends.masters import TrainedWeights
from yeto.trainer.backends.shards import ShardedWeights
from yeto.trainer.packing import MicroBatch


def with_findings(source: Source, findings: ModelFindings | None) -> Source:
    return dataclasses.replace(source, config=findings.added_to(source.config)) if findings else source


def load_frozen_models(
    context: WorkerContext, job: Job, base: Source, policy: TrainedWeights, report_progress: Callable[[], object]
) -> dict[FrozenModel, ShardedWeights]:
    """Load those of the job's frozen models that have no islands of their own."""
    spec = context.journal.state.spec
    models: dict[FrozenModel, ShardedWeights] = {}
    if "reference" in job.frozen_models:
        models["reference"] = frozen_model(base, job, policy.ranks, report_progress)
        models["reference"].refresh(policy.grid)
    if "teacher" in job.frozen_models and not spec.has_teacher_island:
        folder = Path(context.assignment.folders["teacher"])
        if job.trust_remote_code:
            load_own_code(folder)
        source = with_findings(Source.open(folder), spec.teacher_findings)
        models["teacher"] = frozen_model(source, job, policy.ranks, report_progress)
        models["teacher"].refresh({})  # only the student imitates its sampler's rounding
    return models


def _within(vocabulary: int, batch: MicroBatch) -> MicroBatch:
    flat = batch.flat
    if max(flat.inputs.max(), flat.targets.max()) < vocabulary:
        return batch
    inputs = np.where(flat.inputs < vocabulary, flat.inputs, STAND_IN_TOKEN)
    targets = np.where(flat.targets < vocabulary, flat.targets, STAND_IN_TOKEN)
    return MicroBatch(dataclasses.replace(flat, inputs=inputs, targets=targets), batch.inputs.device)


def frozen_logprobs(model: ScoringModel, batches: Sequence[MicroBatch], temperature: float) -> Iterator[torch.Tensor]:
    """The log-probs of each batch's sampled tokens. The policy may have more rows of padding, and sample one."""
    vocabulary = model.model.get_input_embeddings().num_embeddings
    all_scores = score_all(model, [_within(vocabulary, batch) for batch in batches], temperature)
    for batch, scores in zip(batches, all_scores, strict=True):
        yield scores.logprobs.masked_fill(batch.targets >= vocabulary, UNKNOWN_LOGPROB)


def delivered_logprobs(batch: MicroBatch) -> torch.Tensor:
    """The log-probs that a scorer's island has added to the samples. Filler has none."""
    logprobs = batch.flat.teacher_logprobs
    return torch.zeros_like(batch.mask) if logprobs is None else on_device(logprobs, batch.mask.device)
