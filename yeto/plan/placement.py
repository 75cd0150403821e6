"""From an inventory and a job to the journal's launch entry and each node's workers."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from yeto import __version__
from yeto.config.inventory_file import Role
from yeto.config.job import Job
from yeto.config.nodes import Inventory, Island, Node
from yeto.config.secret_options import without_secret_options
from yeto.config.secrets import MASK, is_secret, masked_arguments
from yeto.config.sections.trainer import Offload
from yeto.config.sections.types import Format
from yeto.errors import BadInput, some
from yeto.exchange.journal.launch import IslandSpec, Launch
from yeto.exchange.nodes.assignment import CardWatch, WorkerPlan
from yeto.exchange.nodes.facts import NodeFacts
from yeto.plan.colocation import sleeping_engine_bytes, with_default_staleness
from yeto.plan.commands import trainer_plan
from yeto.plan.formats import SMALLEST_FIRST, has_unused_template, island_format, require_lora_targets
from yeto.plan.inputs import Inputs
from yeto.plan.judge import sharing_notes
from yeto.plan.samplers.engines import context_length, routing_notes, sampler_plan
from yeto.plan.served import served_plan
from yeto.plan.teacher import require_teacher_fits_layout
from yeto.plan.trainer.memory import TrainerModel
from yeto.plan.trainer.memory_fit import divides_ranks, fit, fitted_model, least_offload, shortfall
from yeto.serving.engines import engine_of


def plan_islands(inventory: Inventory, config: dict[str, Any] | None, *, check_room: bool = True) -> list[IslandSpec]:
    try:
        return [_island_spec(inventory, island, config, check_room) for island in inventory.islands]
    except BadInput as error:
        raise BadInput(f"{inventory.path}: {error}") from None


def _island_spec(inventory: Inventory, island: Island, config: dict[str, Any] | None, check_room: bool) -> IslandSpec:
    format = island_format(island, config) if island.role == "sampler" else None
    span = 1
    if format:
        engine = engine_of(island, config or {})
        span = engine.replica_shape(format).nodes
        if check_room:
            engine.require_room(format)

    takes_turns = island.role == "sampler" and island.takes_turns
    is_on_others_cards = takes_turns or island.members[0].is_guest
    priced = [] if is_on_others_cards else island.members
    return IslandSpec(
        name=island.name,
        role=island.role,
        family=island.family,
        format=format,
        cards={member.node.name: len(member.cards) for member in island.members},
        nodes_per_replica=span,
        spares=[member.node.name for member in island.members if member.node.spare],
        sizes=[len(island.working)] if island.role == "trainer" else [],
        tflops=island.members[0].node.tflops,
        price_per_hour=sum(
            (member.node.price_per_hour or 0) * len(member.cards) / member.node.cards for member in priced
        ),
        takes_turns=takes_turns,
    )


def role_notes(inventory: Inventory) -> list[str]:
    """Where the job's roles and the inventory's differ."""
    idle: dict[Role, list[str]] = {}
    for island in inventory.unused:
        for member in island.working:
            if not member.takes_turns:  # such cards still train
                idle.setdefault(island.role, []).append(member.node.name)
    notes = [f"The job uses no {role}, so those cards of {some(names)} stay idle." for role, names in idle.items()]
    return [*sharing_notes(inventory), *notes]


def quantization_notes(spec: Launch) -> list[str]:
    """Which weights a quantized run's rewards are of."""
    quantized = [format for format in spec.served_formats if format != "bf16"]
    if not quantized or not spec.job.method.has_samplers:
        return []
    rollouts = f"Rollouts will be quantized to {' and '.join(quantized)}."
    if spec.grid:
        return [f"{rollouts} The trainer computes with the {spec.grid} weights too, and `export` writes those."]
    return [
        f"{rollouts} With trainer.match_grid off, the trainer learns unquantized weights, and `export` writes those. "
        "`yeto rl eval --run` scores them."
    ]


def formats_of(islands: list[IslandSpec], job: Job) -> list[Format]:
    """The formats that the run publishes, smallest first."""
    wanted = {*(island.format for island in islands), *job.release.also}
    return [format for format in SMALLEST_FIRST if format in wanted]


def _sizes_that_fit(model: TrainerModel, trainer: Island, offload: Offload) -> list[int]:
    """The numbers of nodes on which the trainer could go on. One with nodes of different sizes never shrinks."""
    card_counts = {len(member.cards) for member in trainer.members}
    if len(card_counts) > 1:
        return [len(trainer.working)]
    [cards] = card_counts
    sizes = [size for size in range(1, len(trainer.working) + 1) if divides_ranks(model.job, size * cards)]
    return [size for size in sizes if fit(model, trainer, offload, size).fits]


def plan_launch(inventory: Inventory, inputs: Inputs) -> Launch:
    """The journal's launch entry. Until the model is counted, what the plan chooses for the trainer is provisional."""
    job = with_default_staleness(inputs.job, inventory)
    islands = plan_islands(inventory, inputs.config)
    trainer = inventory.trainer
    formats = formats_of(islands, job)
    if inputs.config and has_unused_template(job, formats):
        raise BadInput(
            "release.template would not be used, as the run publishes no quantized format. "
            "Remove it, or give a sampler the template's `format`."
        )
    offload = "none" if job.trainer.offload == "auto" else job.trainer.offload
    planned_memory_gib = None
    teacher_shapes = inputs.teacher.model_check.parameter_shapes if inputs.teacher else None
    if inputs.parameter_shapes and inputs.config:
        require_lora_targets(job, inputs.config, inputs.parameter_shapes)
        sleeping = sleeping_engine_bytes(inventory, islands, inputs.config)
        model = fitted_model(
            trainer,
            inputs.parameter_shapes,
            inputs.config,
            job,
            formats,
            teacher_shapes,
            sleeping,
            inputs.critic_shapes,
        )
        chosen = least_offload(model, trainer, len(trainer.working))
        if not chosen.fits:
            raise BadInput(f"{inventory.path}: {shortfall(model, trainer, chosen)} `yeto rl plan` has the details.")
        job = model.job
        for other in inputs.beside_policy:
            require_teacher_fits_layout(job, other, inventory)
        offload = chosen.offload
        planned_memory_gib = round(sum((chosen.estimate.device or chosen.estimate.host).values()) / 2**30, 2)
        if job.faults.shrink:
            islands[0] = islands[0].model_copy(update={"sizes": _sizes_that_fit(model, trainer, offload)})
    if None in routing_notes(list(inventory.samplers), job, inputs.config or {}).values():
        job = job.model_copy(update={"trainer": job.trainer.model_copy(update={"replay_routing": True})})
    return Launch(
        yeto_version=__version__,
        job=without_secret_options(job),
        model_identity=inputs.folders["model"].identity or job.model,
        data=inputs.data.rows.dataset,
        held_out=inputs.data.held_out.dataset if inputs.data.held_out else None,
        islands=islands,
        formats=formats,
        context=context_length(job, inputs.config or {}),
        offload=offload,
        planned_memory_gib=planned_memory_gib,
        inventory=[node.without_secrets() for node in inventory.nodes],
        reader_version=inputs.data.reader_version,
        findings=inputs.model_check.findings if inputs.model_check else None,
        mixture=inputs.data.shares,
        judge_identity=inputs.identity_of("judge"),
        critic_identity=inputs.identity_of("critic"),
        critic_findings=inputs.critic.model_check.findings if inputs.critic else None,
        teacher_identity=inputs.identity_of("teacher"),
        teacher_findings=inputs.teacher.model_check.findings if inputs.teacher else None,
        loss_digest=_loss_digest(inputs),
        source_runs=inputs.source_runs,
        rows_read=inputs.data.rows_read,
        data_lacks=inputs.data.too_long,
        held_out_lacks=inputs.data.held_out_too_long,
        scorer_digest=_scorer_digest(inputs),
        is_rented=bool(inventory.provision),
    )


def _scorer_digest(inputs: Inputs) -> str:
    """A digest of the files that the samplers' functions come with, wherever those lie."""
    bundles = (files for name, files in inputs.functions.items() if name not in inputs.trainer_functions)
    digests = {hashlib.sha256(content).digest() for files in bundles for content in files.values()}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _loss_digest(inputs: Inputs) -> str | None:
    """A digest of the name and the code of the user's loss, wherever those lie."""
    loss = inputs.job.algorithm.loss
    if not loss:
        return None
    code = sorted(source for name, source in inputs.functions.get(loss, {}).items() if name.endswith(".py"))
    return hashlib.sha256(repr([loss.rpartition("/")[2], code]).encode()).hexdigest()


@functools.cache
def _slow_digest(text: str, salt: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), 50_000)


def node_identity(node: Node, run: str, secrets: Mapping[str, str], *more: object) -> str:
    """A digest of a node's settings.

    It goes to the store, so what may be secret is hashed slowly, to be hard to guess.
    """
    engines = [node.engine_of(share) for share in node.shares]
    private = repr(
        [{**node.env, **secrets}, node.container_args, node.store, [(engine.env, engine.args) for engine in engines]]
    )
    return hashlib.sha256(repr([node.without_secrets(), _slow_digest(private, run), *more]).encode()).hexdigest()


def plan_workers(
    inventory: Inventory, inputs: Inputs, launch: Launch, facts: Mapping[str, NodeFacts]
) -> dict[str, list[WorkerPlan]]:
    """Each node's workers."""
    workers: dict[str, list[WorkerPlan]] = {node.name: [] for node in inventory.nodes}
    job = inputs.job
    images = inputs.may_have_images
    for island in inventory.islands:
        format = launch.island(island.name).format
        leader = facts[island.members[0].node.name]
        for member in island.members:
            if format:
                plan = sampler_plan(island, member, facts, format, job, inputs.config or {}, images=images)
            elif island.role in inputs.served:
                plan = served_plan(island, member, facts, job, inputs.served[island.role])
            else:
                plan = trainer_plan(island, member, facts[member.node.name], leader, job.checkpoint.grace_s)
            workers[member.node.name].append(plan)
    return workers


def _spans_nodes(island: IslandSpec) -> bool:
    """Whether its collectives run between nodes."""
    return len(island.usual_nodes) > 1 if island.role == "trainer" else island.nodes_per_replica > 1


def card_watch(node: Node, launch: Launch, granted_devices: Sequence[str]) -> CardWatch | None:
    if node.family == "cpu" or "cards" in node.skip_checks:
        return None
    is_linked = any(_spans_nodes(island) for island in launch.islands if node.name in island.cards)
    cards = [node.runtime_index(card) for card in node.used_cards]
    if granted_devices and all(map(str.isdecimal, granted_devices)):
        cards = [int(granted_devices[card]) for card in cards]
    return CardWatch(
        family=node.family,
        cards=cards,
        links=is_linked and node.family == "npu" and "links" not in node.skip_checks,
        health="health" not in node.skip_checks,
        in_container=node.runtime != "host",
    )


def shown_worker(worker: WorkerPlan) -> dict[str, Any]:
    """A worker as a dry run and a report show it, with the secrets in its variables and arguments masked."""
    shown = worker.model_dump()
    for command in (shown, *shown["engines"]):
        command["argv"] = masked_arguments(command["argv"])
        command["env"] = {name: MASK if is_secret(name, value) else value for name, value in command["env"].items()}
    return shown
