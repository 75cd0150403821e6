"""Scores the student's tokens with a teacher on the trainer's own cards."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from yeto.exchange.teacher_scores import STAND_IN_TOKEN, UNKNOWN_LOGPROB
from yeto.trainer.backends.base import ScoringModel, score_all
from yeto.trainer.packing import MicroBatch


def _within(vocabulary: int, batch: MicroBatch) -> MicroBatch:
    flat = batch.flat
    if max(flat.inputs.max(), flat.targets.max()) < vocabulary:
        return batch
    inputs = np.where(flat.inputs < vocabulary, flat.inputs, STAND_IN_TOKEN)
    targets = np.where(flat.targets < vocabulary, flat.targets, STAND_IN_TOKEN)
    return MicroBatch(dataclasses.replace(flat, inputs=inputs, targets=targets), batch.inputs.device)


def teachers_logprobs(
    teacher: ScoringModel, batches: Sequence[MicroBatch], temperature: float
) -> Iterator[torch.Tensor]:
    """Of each batch's sampled tokens. The student may have more rows of padding than the teacher, and sample one."""
    vocabulary = teacher.model.get_input_embeddings().num_embeddings
    all_scores = score_all(teacher, [_within(vocabulary, batch) for batch in batches], temperature)
    for batch, scores in zip(batches, all_scores, strict=True):
        yield scores.logprobs.masked_fill(batch.targets >= vocabulary, UNKNOWN_LOGPROB)
