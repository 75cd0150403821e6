"""One step of one pass, through the trainer's own `StepRunner`."""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from yeto.exchange.rehearsals import Rehearsal, RehearsalRequest
from yeto.exchange.samples import Answer
from yeto.families import trains_packed
from yeto.modeling.devices import Device
from yeto.modeling.images import Inputs
from yeto.modeling.own_code import load_own_code
from yeto.trainer.backends.fsdp2.vision import GRID
from yeto.trainer.packing import Branch, FlatBatch, PackedGroup
from yeto.trainer.ranks import Ranks
from yeto.trainer.rehearsal.fake_device import start_fake_island
from yeto.trainer.rehearsal.meter import Meter
from yeto.trainer.rehearsal.models import RehearsedModel, RehearsedPolicy
from yeto.trainer.rehearsal.vendor_calls import rehearsed_kernels
from yeto.trainer.step import StepRunner
from yeto.trainer.step_plan import MiniBatchPlan, StepPlan


def _answer(length: int) -> Answer:
    sampled = {"tokens": [0] * length, "logprobs": [0.0] * length, "mask": [1] * length, "releases": [(0, length)]}
    return Answer.model_validate({**sampled, "reward": 0, "text": "", "truncated": False})


def _step_plan(request: RehearsalRequest, image_token: int | None) -> StepPlan:
    """If the model can see, half of each prompt is an image."""
    trees = []
    for number, (prompt_length, answer_lengths) in enumerate(request.trees):
        prompt = [0] * prompt_length
        images = []
        if image_token is not None and prompt_length > 1:
            prompt[: prompt_length // 2] = [image_token] * (prompt_length // 2)
            images = [str(number)]
        trees.append(PackedGroup(prompt, [Branch(_answer(length), 1.0) for length in answer_lengths], "", images))
    batch = FlatBatch.of(trees)
    return StepPlan([MiniBatchPlan([], [batch], len(batch.targets), len(batch.islands))], [])


def rehearse(request: RehearsalRequest) -> Rehearsal:
    job = request.job
    config = request.config
    if request.own_code:
        load_own_code(Path(request.own_code))
    meter = Meter(request.ranks_per_node)
    ranks = Ranks(Device(start_fake_island(request.ranks), torch.bfloat16, rehearsed_kernels(meter)), job.trainer)
    source: Any = SimpleNamespace(config=config)
    image_token = config.get("image_token_id") if "vision_config" in config and trains_packed(config) else None
    plan = _step_plan(request, image_token)

    def images(tree: PackedGroup) -> Inputs:
        return {GRID: torch.empty(tree.prompt.count(image_token or 0))}

    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    with contextlib.ExitStack() as modes:

        def enter_fake_mode() -> None:
            modes.enter_context(fake_mode)
            modes.enter_context(meter)

        RehearsedModel.enter_fake_mode = enter_fake_mode
        reference = None
        if job.algorithm.needs_reference:
            reference = RehearsedModel(source, job, ranks, frozen=True)
            modes.close()
        policy = RehearsedPolicy(source, None, job, ranks)
        policy.meter = meter
        policy.grid = policy.grid_of_format(config, request.grid)
        policy.sync_weights()
        if reference:
            reference.refresh(policy.grid)
        StepRunner(policy, reference, job, images).run_plan(plan, job.optimizer.lr)

    [batch] = plan.mini_batches[0].learning
    counts = policy.pass_counts
    return Rehearsal(
        peak_gib=round(meter.peak_bytes / 2**30, 2),
        tokens=-(-len(batch.inputs) // ranks.sequence),
        sequences=len(batch.islands),
        operators=counts["operators"],
        flops=counts["flops"],
        collective_bytes=counts["collective_bytes"],
        inter_node_bytes=counts["inter_node_bytes"],
    )
