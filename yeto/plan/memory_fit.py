"""Whether the trainer fits its nodes, with how much offloading, and on how many nodes it would."""

from dataclasses import dataclass, replace
from typing import Any

from yeto.config.job import Format, Job, Offload
from yeto.config.nodes import Island
from yeto.exchange.parameter_shapes import ParameterShapes
from yeto.plan.memory import OFFLOADS, Estimate, TrainerModel

_MOST_NODES = 4096
_MOST_HALVINGS = 3
_USABLE_HOST = 0.95


@dataclass(frozen=True)
class Fit:
    offload: Offload
    estimate: Estimate
    device_gib: float
    host_gib: float
    fits: bool


def divides_ranks(job: Job, ranks: int) -> bool:
    return not ranks % (job.trainer.shard_ranks or 1) and not ranks % job.trainer.sequence_parallel


def fit(model: TrainerModel, island: Island, offload: Offload, nodes: int) -> Fit:
    """On its first `nodes` nodes, and beyond those on more of its smallest."""
    counts = [len(member.cards) for member in island.working[:nodes]]
    estimate = model.estimate(sum(counts) + min(counts) * (nodes - len(counts)), offload)
    device = sum(estimate.device.values()) / 2**30
    rank = sum(estimate.host.values()) / 2**30
    fits = all(
        rank * len(member.cards) <= member.node.host_memory_gib * _USABLE_HOST
        and device <= (member.node.hbm_gib or member.node.host_memory_gib)
        for member in island.members
    )
    return Fit(offload, estimate, round(device, 2), round(rank * max(counts), 2), fits)


def least_offload(model: TrainerModel, island: Island, nodes: int) -> Fit:
    """The first offload mode that fits. If none does, the last."""
    if model.job.trainer.offload != "auto":
        return fit(model, island, model.job.trainer.offload, nodes)
    for mode in OFFLOADS:
        result = fit(model, island, mode, nodes)
        if result.fits or model.on_cpu:  # a processor has nowhere to offload to
            break
    return result


def fitted_model(
    island: Island, parameter_shapes: ParameterShapes, config: dict[str, Any], job: Job, formats: list[Format]
) -> TrainerModel:
    """A processor has nowhere to offload to, so a micro-batch that the job leaves open is halved until it fits."""
    model = TrainerModel.of(island, parameter_shapes, config, job, formats)
    settings = job.trainer
    if not model.on_cpu or "micro_batch_tokens" in settings.model_fields_set:
        return model
    for halvings in range(_MOST_HALVINGS + 1):
        smaller = settings.model_copy(update={"micro_batch_tokens": settings.micro_batch_tokens >> halvings})
        trial = replace(model, job=job.model_copy(update={"trainer": smaller}))
        if least_offload(trial, island, len(island.working)).fits:
            return trial
    return model


def nodes_needed(model: TrainerModel, island: Island) -> int | None:
    """None if no number will do, as when one gathered layer is too much for a card."""
    if not least_offload(model, island, _MOST_NODES).fits:
        return None
    too_few = 0
    enough = _MOST_NODES
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if least_offload(model, island, middle).fits else (middle, enough)
    return enough


def shortfall(model: TrainerModel, island: Island, found: Fit) -> str:
    node = island.members[0].node
    needed = nodes_needed(model, island)
    cards = ""
    if not model.on_cpu:
        cards = f"{found.device_gib:,.1f} GiB of each card's {node.hbm_gib or node.host_memory_gib:g}, and "
    terms = found.estimate.device or found.estimate.host
    largest = max(terms, key=terms.__getitem__)
    fix = f"More nodes would not help. Its largest part is `{largest}`: lower the token limits, or use larger cards."
    if needed:
        fix = f"It would fit on {needed} such nodes."
    return (
        f"the trainer does not fit: with offload `{found.offload}` it needs {cards}{found.host_gib:,.1f} GiB of a "
        f"host's {node.host_memory_gib:g}. {fix}"
    )
