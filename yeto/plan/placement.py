"""From an inventory and a job to the journal's launch entry and each node's workers."""

from collections.abc import Mapping

from yeto import __version__
from yeto.config.job import Format
from yeto.config.nodes import Inventory
from yeto.errors import BadInput
from yeto.exchange.assignment import WorkerPlan
from yeto.exchange.entries import IslandSpec, Launch
from yeto.plan.commands import NodeFacts, sampler_plan, trainer_plan
from yeto.plan.formats import SMALLEST_FIRST, island_format
from yeto.plan.inputs import Inputs

# A replay gives the same weights whatever these are. The journal keeps each step's learning rate.
_MAY_CHANGE = {
    *("steps", "reward", "model", "data", "optimizer.lr", "optimizer.schedule", "optimizer.warmup_steps"),
    *("rollout.staleness", "rollout.max_age", "rollout.max_prompt_tokens", "rollout.reward_timeout_s"),
    *("trainer.micro_batch_tokens", "release.full_every", "release.also"),
}


def plan_launch(inventory: Inventory, inputs: Inputs) -> Launch:
    islands = [
        IslandSpec(
            name=island.name,
            role=island.role,
            family=island.family,
            format=island_format(island, inventory, inputs.config) if island.role == "sampler" else None,
            cards={member.node.name: len(member.cards) for member in island.members},
        )
        for island in inventory.islands
    ]
    wanted: set[Format | None] = {*(island.format for island in islands), *inputs.job.release.also}
    return Launch(
        yeto_version=__version__,
        job=inputs.job,
        model_identity=inputs.folders["model"].identity or inputs.job.model,
        data=inputs.rows.dataset,
        islands=islands,
        formats=[format for format in SMALLEST_FIRST if format in wanted],
    )


def plan_workers(
    inventory: Inventory, inputs: Inputs, launch: Launch, facts: Mapping[str, NodeFacts]
) -> dict[str, list[WorkerPlan]]:
    """By node."""
    workers: dict[str, list[WorkerPlan]] = {node.name: [] for node in inventory.nodes}
    for island in inventory.islands:
        format = launch.island(island.name).format
        for member in island.members:
            own = facts[member.node.name]
            workers[member.node.name].append(
                sampler_plan(island, member, own, format, inputs.job, inputs.config or {})
                if format
                else trainer_plan(island, member, own, facts[island.members[0].node.name])
            )
    return workers


def _settings(launch: Launch) -> dict[str, object]:
    flat: dict[str, object] = {
        "the model's files": launch.model_identity[:12],
        "the data's rows": launch.data.digest[:12],
    }
    flat["the trainer's grid"] = launch.formats[0]
    for key, value in launch.job.model_dump().items():
        flat |= {f"{key}.{inner}": each for inner, each in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def require_resumable(name: str, before: Launch, now: Launch, entered_steps: int) -> None:
    old, new = _settings(before), _settings(now)
    changes = [
        f"{key} was {old[key]!r} and is now {new[key]!r}"
        for key in new
        if old[key] != new[key] and key not in _MAY_CHANGE
    ]
    if now.job.steps < entered_steps:
        changes.append(f"steps is {now.job.steps}, and {entered_steps} are taken")
    if changes:
        raise BadInput(
            f"The run {name!r} cannot be resumed: {'; '.join(changes)}. Undo that, or give --run a new name."
        )
