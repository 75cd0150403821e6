"""One step of one pass, through the trainer's own `StepRunner`."""

import contextlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from yeto.algorithms.critic_job import critic_job
from yeto.exchange.models.rehearsals import Rehearsal, RehearsalRequest
from yeto.exchange.samples import Answer
from yeto.families import trains_packed
from yeto.families.flops import ForwardFlops
from yeto.modeling.devices import Device
from yeto.modeling.head import WIDENING_DEVICES
from yeto.modeling.images import Inputs
from yeto.modeling.structure.own_code import load_own_code
from yeto.modeling.structure.parts import decoder_layers
from yeto.trainer.backends.fsdp2.vision import GRID
from yeto.trainer.backends.megatron.cpu_shims import apply_shims
from yeto.trainer.critic import CriticRunner, ValuePass
from yeto.trainer.packing import FlatBatch
from yeto.trainer.ranks import Ranks
from yeto.trainer.rehearsal.fake_device import start_fake_island
from yeto.trainer.rehearsal.meter import PICOSECONDS, Meter, Rates
from yeto.trainer.rehearsal.models import RehearsedModel, RehearsedPolicy, RehearsedWeights
from yeto.trainer.rehearsal.stages import RehearsedStage, RehearsedStagePolicy
from yeto.trainer.rehearsal.vendor_calls import rehearsed_kernels
from yeto.trainer.step import StepRunner
from yeto.trainer.step_plan import MiniBatchPlan, StepPlan
from yeto.trainer.trees import Branch, PackedGroup

_LISTED_SHARES = 12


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


def _rehearse_critic(runner: CriticRunner, plan: StepPlan, meter: Meter, request: RehearsalRequest) -> float:
    """Returns the bytes that its learning sends between nodes for each of the policy's passes."""
    with meter.counting("critic's weights"):
        runner.model.sync_weights()
    [batch] = runner.load(plan)
    [values] = runner.values([batch])
    settings = request.job.critic
    runner.update(plan, [ValuePass(batch, values, returns=values)], settings.lr)  # fake values give no returns
    once_an_update = meter.parts.pop("critic's weights") + meter.parts.pop("reduction", Counter())
    crossing = meter.parts.pop("pass")["inter_node_bytes"] + once_an_update["inter_node_bytes"] / request.passes
    return crossing * settings.updates


def _stages_like_this_one(request: RehearsalRequest) -> float:
    """By which its traffic is multiplied. If it has fewer layers than the others, the whole way has more."""
    sizes = request.job.trainer.stage_layers
    return max(len(sizes), sum(sizes) / sizes[request.stage]) if sizes else 1


def _useful_flops(request: RehearsalRequest, policy: RehearsedWeights, batch: FlatBatch) -> float:
    """Of the pass through this stage, as the trainer's MFU counts them: without recomputation."""
    settings = request.job.trainer
    forward = ForwardFlops(request.config, {name: shape.numel() for name, shape in policy.shapes.items()})
    layers = len(decoder_layers(policy.model))
    passes = 1 + 2 * (settings.train_layers or layers) / layers
    head = forward.head(batch.shapes)
    own_layers = settings.stage_layers[request.stage] / layers if settings.stage_layers else 1
    own_head = head if request.stage == settings.stages - 1 else 0
    return ((forward(batch.shapes) - head) * own_layers + own_head) * passes + forward.indexing(batch.shapes)


def rehearse(request: RehearsalRequest) -> Rehearsal:
    job = request.job
    config = request.config
    if request.own_code:
        load_own_code(Path(request.own_code))
    meter = Meter(request.ranks_per_node, Rates.of(request.peak_flops, request.memory_bytes_s))
    place = start_fake_island(request.ranks, request.stage * request.ranks // job.trainer.stages)
    if request.compiles:
        WIDENING_DEVICES.add(place.type)
    kernels = rehearsed_kernels(meter, is_fused=job.trainer.fuses(on_cpu=False), compiles=request.compiles)
    ranks = Ranks(Device(place, torch.bfloat16, kernels), job.trainer)
    is_pipelined = job.trainer.backend == "megatron"
    if is_pipelined:
        apply_shims(place)
        RehearsedStage.in_flight = min(ranks.stages - ranks.stage, request.passes)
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

        RehearsedWeights.enter_fake_mode = enter_fake_mode
        RehearsedWeights.meter = meter
        reference = None
        if job.algorithm.needs_reference:
            reference = (RehearsedStage if is_pipelined else RehearsedModel)(source, job, ranks, frozen=True)
            modes.close()
        trained_kind = RehearsedStagePolicy if is_pipelined else RehearsedPolicy
        critic = None
        if request.critic_config:
            critic_source: Any = SimpleNamespace(config=request.critic_config)
            critic = trained_kind(critic_source, None, critic_job(job, request.config, request.critic_config), ranks)
            modes.close()
        policy = trained_kind(source, None, job, ranks)
        policy.grid = policy.grid_of_format(config, request.grid)
        with meter.counting("new weights"):
            policy.sync_weights()
        if reference:
            reference.refresh(policy.grid)
        critic_crossing = _rehearse_critic(CriticRunner(critic, job, images), plan, meter, request) if critic else 0
        StepRunner(policy, {"reference": reference} if reference else {}, job, images).run_plan(plan, job.optimizer.lr)

    [batch] = plan.mini_batches[0].learning
    counts = meter.parts.pop("pass")
    tokens = -(-len(batch.inputs) // ranks.sequence)
    once_an_update = sum(part["inter_node_bytes"] for part in meter.parts.values())
    crossing = counts["inter_node_bytes"] + once_an_update / request.passes + critic_crossing
    times = Counter({name.removeprefix(PICOSECONDS): ps for name, ps in counts.items() if name.startswith(PICOSECONDS)})
    useful = _useful_flops(request, policy, batch) / ranks.sequence
    return Rehearsal(
        peak_gib=round(meter.peak_bytes / 2**30, 2),
        tokens=tokens,
        sequences=len(batch.islands),
        operators=counts["operators"],
        flops=counts["flops"],
        memory_bytes=counts["memory_bytes"],
        best_mfu=round(useful / request.peak_flops / (times.total() / 1e12), 3),
        time_shares={name: round(ps / times.total(), 3) for name, ps in times.most_common(_LISTED_SHARES)},
        collective_bytes=counts["collective_bytes"],
        inter_node_bytes=counts["inter_node_bytes"],
        inter_node_bytes_per_token=round(crossing * _stages_like_this_one(request) / tokens),
        stage=request.stage,
    )
