"""`yeto rl plan`: what a job needs of an inventory, from the model's config.json alone."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.config.job_file import job_warnings
from yeto.config.nodes import Inventory, Island
from yeto.config.sections.trainer import Offload
from yeto.errors import BadInput, YetoError
from yeto.exchange.journal.launch import IslandSpec
from yeto.exchange.models.rehearsals import Rehearsal
from yeto.exchange.nodes.facts import NodeFacts
from yeto.plan.balance import balance
from yeto.plan.colocation import sleeping_engine_bytes
from yeto.plan.disk import checkpoint_writers, history_bytes
from yeto.plan.formats import require_decoder, require_lora_targets, require_trainable
from yeto.plan.inputs import model_folder
from yeto.plan.judge import served_judge
from yeto.plan.lengths import Lengths
from yeto.plan.measured import Measured, with_mean_length
from yeto.plan.model_check import check_model, checked_config, model_check_notes
from yeto.plan.placement import formats_of, plan_islands, role_notes
from yeto.plan.rates import GUESS, figures_of
from yeto.plan.samplers.engines import routing_notes
from yeto.plan.samplers.summary import sampler_report, sampler_warnings
from yeto.plan.splits import Split
from yeto.plan.teacher import CheckedModel, check_teacher, require_teacher_fits_layout, served_teacher
from yeto.plan.trainer import rehearsal
from yeto.plan.trainer.backends import compare_backends
from yeto.plan.trainer.layouts import ranks_on
from yeto.plan.trainer.memory import ModelShapes, TrainerModel, release_bytes
from yeto.plan.trainer.memory_fit import fit, fitted_model, least_offload, nodes_needed, shortfall
from yeto.plan.trainer.step_time import HardwareRates, fullest_pass_traffic
from yeto.plan.whole_step import StepEstimates
from yeto.quant.files.checkpoint import read_config
from yeto.tasks.data.preprocess import prepare_data

WRITE_GB_S = 0.5
"""Assumed for each node's checkpoint."""


def _gib(size: float) -> float:
    return round(size / 2**30, 2)


def _warnings(job: Job, ranks: int) -> list[str]:
    warnings = job_warnings(job)
    prompts = job.rollout.prompts_per_step
    if prompts * job.rollout.answers_per_prompt // job.trainer.mini_batches < ranks // job.trainer.sequence_parallel:
        warnings.append(
            f"A mini-batch has fewer answers than the trainer's {ranks} ranks, so some idle. "
            "Raise rollout.prompts_per_step."
        )
    try:
        rows = prepare_data(job, None).rows.dataset.rows
        if rows < prompts:
            warnings.append(f"The data has {rows} rows, fewer than the {prompts} prompts of a step.")
    except BadInput as error:
        warnings.append(f"The data is not ready: {error}")
    return warnings


def _models_beside(
    job: Job, folder: Path, config: dict[str, Any], inventory: Inventory, cache: Path
) -> tuple[CheckedModel | None, CheckedModel | None]:
    """Check the job's other models. Returns the teacher and the critic's own model, if the trainer holds them."""
    teacher = critic = None
    if job.teacher and inventory.teachers:
        served_teacher(job, folder, model_folder(job.teacher), inventory)
    elif job.teacher:
        teacher = check_teacher(job, folder, config, model_folder(job.teacher), cache)
    if job.judge:
        served_judge(job, config, model_folder(job.judge, "judge"), inventory)
    if job.critic.model:
        critic = check_teacher(job, folder, config, model_folder(job.critic.model, "critic"), cache, "critic")
    return teacher, critic


def _rehearsed(model: TrainerModel, offload: Offload, trainer: Island, islands: list[IslandSpec]) -> Rehearsal:
    served = model.formats
    if model.job.method.has_samplers:
        served = [format for format in served if any(spec.format == format for spec in islands)]
    grid = served[0] if served and model.job.trainer.match_grid else None
    return rehearsal.rehearse(model, offload, grid, ranks_on(trainer, len(trainer.working)), HardwareRates.of(trainer))


def _in_proportion(compared: dict[str, Any], job: Job, step_s: float) -> dict[str, Any]:
    """What a rehearsal or a run has corrected in the job's own back end is taken to hold for the other too."""
    summaries = compared["backends"]
    scale = step_s / (summaries[job.trainer.backend]["step_s"] or step_s)
    scaled = {name: summary | {"step_s": round(scale * summary["step_s"], 3)} for name, summary in summaries.items()}
    return compared | {"backends": scaled}


def _measured_report(measured: Measured, estimates: StepEstimates) -> dict[str, Any]:
    return {
        "run": measured.run,
        "steps": measured.steps,
        "trainer_s": round(measured.trainer_s, 3),
        "sampling_s": round(measured.sampling_s, 3),
        "sets_trainer": estimates.trainer_scale != 1,
        "sets_sampling": estimates.sampling_scale != 1,
    }


def _kept_release_bytes(model: TrainerModel) -> int:
    """Of the full releases that `checkpoint.keep_releases` keeps. The deltas' size depends on the learning rate."""
    job = model.job
    if not job.checkpoint.keep_releases:
        return 0
    smallest = min(release_bytes(model.parameter_shapes, model.config, format) for format in [*model.formats, "bf16"])
    return smallest * (1 + job.steps // (job.release.every * job.release.full_every))


def make_plan(
    inventory: Inventory,
    job: Job,
    cache: Path,
    *,
    rehearse: bool = False,
    facts: Mapping[str, NodeFacts] | None = None,
    measured: Measured | None = None,
) -> dict[str, Any]:
    """`facts` has the engines' versions, by node. One that is not known counts as the newest."""
    facts = facts or {}
    lengths = measured.lengths_within(job) if measured else Lengths.of(job)
    lengths_from = "rollout.mean_new_tokens" if job.rollout.mean_new_tokens else "limits"
    if measured and not job.rollout.mean_new_tokens:
        lengths_from = "run"
        job = with_mean_length(job, lengths.mean)
    folder = model_folder(job.model)
    config = read_config(folder)
    require_decoder(job, config)
    model_check = check_model(job, config, folder, cache)
    if not model_check:
        raise YetoError("Counting the model needs torch and transformers. Install yeto's `train` extra.")
    config = checked_config(job, config, model_check)
    require_trainable(job, config, inventory)
    islands = plan_islands(inventory, config, check_room=False)
    trainer = inventory.trainer
    parameter_shapes = model_check.parameter_shapes
    require_lora_targets(job, config, parameter_shapes)
    teacher, critic = _models_beside(job, folder, config, inventory, cache)
    fit_to = functools.partial(
        fitted_model,
        parameter_shapes=parameter_shapes,
        config=config,
        job=job,
        formats=formats_of(islands, job),
        teacher=teacher.model_check.parameter_shapes if teacher else None,
        sleeping_engine=sleeping_engine_bytes(inventory, islands, config),
        critic=ModelShapes(critic.config, critic.model_check.parameter_shapes) if critic else None,
    )
    model = fit_to(trainer)
    for other in filter(None, (teacher, critic)):
        require_teacher_fits_layout(model.job, other, inventory)
    nodes = len(trainer.working)
    ranks = sum(len(member.cards) for member in trainer.working)
    chosen = least_offload(model, trainer, nodes)
    modes = [fit(model, trainer, mode, nodes) for mode in model.offloads]
    served = [
        replace(island, format=spec.format)
        for island, spec in zip(inventory.islands, islands, strict=True)
        if spec.format
    ]
    describe = functools.partial(sampler_report, model=model, facts=facts)
    samplers = list(map(describe, served))
    problems = [] if chosen.fits else [shortfall(model, trainer, chosen)]
    problems += filter(None, (sampler["problem"] for sampler in samplers))
    writers = checkpoint_writers(trainer, job)
    split = Split(trainer, [island for island in served if island.role == "sampler"])
    estimates = StepEstimates(job, model, split, lengths, fit_to, describe)
    rehearsed = _rehearsed(model, chosen.offload, trainer, islands) if rehearse else None
    if rehearsed and model.job.trainer.backend == "fsdp":  # Megatron is rehearsed without the vendor's fused layers
        estimates = replace(estimates, traffic_scale=rehearsed.memory_bytes / fullest_pass_traffic(model, ranks))
    if measured and measured.has_the_work_of(job):
        estimates = estimates.matched_to(measured)
    speeds = estimates.speeds(trainer)
    step = estimates.step_time(model, trainer)
    figures = {island.name: figures_of(island) for island in (trainer, *split.samplers)}
    # Nothing is known of a processor's engine until a run has measured it.
    knows_sampling = estimates.sampling_scale != 1 or all(island.family != "cpu" for island in (trainer, *served))
    settings = model.job.trainer
    routing = routing_notes(list(inventory.samplers), job, config, facts)
    report = {
        "parameters": parameter_shapes.parameters,
        "trained_parameters": model.checkpoint_bytes // 12,
        "fits": not problems,
        "problems": problems,
        "warnings": _warnings(model.job, ranks) + sampler_warnings(samplers, routing),
        "replay_routing": None in routing.values(),
        "turned_off": model_check.findings.off,
        "notes": [*model_check_notes(model_check, inventory), *role_notes(inventory)],
        "ranks": ranks,
        "offload": chosen.offload,
        "micro_batch_tokens": settings.micro_batch_tokens,
        "recomputed_layers": model.recomputed_layers,
        "layers": model.layers_of_a_rank,
        "fused": settings.fuses(model.on_cpu),
        "sequence_parallel": settings.sequence_parallel,
        "expert_parallel": settings.expert_parallel,
        "backend": settings.backend,
        "pipeline_parallel": settings.stages,
        "stage_layers": list(settings.stage_layers),
        "idle_share": round(step.idle_share, 3),
        **_in_proportion(compare_backends(job, model, trainer, teacher.config if teacher else None), job, step.seconds),
        "step_s": round(step.seconds, 3),
        "step": {
            "bound": step.bound,
            "seconds": {part: round(seconds, 3) for part, seconds in step.parts.items()},
            "tflops": speeds.flops / 1e12,
            "link_gb_s": speeds.link / 1e9,
            "fabric_gbit_s": speeds.fabric * 8 / 1e9,
            "memory_gb_s": speeds.traffic / 1e9,
            "guesses": [key for key, figure in figures[trainer.name].items() if figure.source == GUESS],
            "traffic_scale": round(estimates.traffic_scale, 3),
        },
        "figures": {name: {key: each._asdict() for key, each in own.items()} for name, own in figures.items()},
        "lengths": {**lengths._asdict(), "from": lengths_from},
        "measured": measured and _measured_report(measured, estimates),
        "balance": balance(estimates, step.seconds, chosen.fits) if knows_sampling else None,
        "device_gib": chosen.device_gib,
        "host_gib": chosen.host_gib,
        "nodes_needed": nodes_needed(model, trainer),
        "modes": {
            mode_fit.offload: {
                "fits": mode_fit.fits,
                "device_gib": mode_fit.device_gib,
                "host_gib": mode_fit.host_gib,
                "device": {name: _gib(size) for name, size in mode_fit.estimate.device.items()},
                "host_per_rank": {name: _gib(size) for name, size in mode_fit.estimate.host.items()},
            }
            for mode_fit in modes
        },
        "samplers": samplers,
        "release_bytes": {
            format: release_bytes(parameter_shapes, config, format) for format in [*model.formats, "bf16"]
        },
        "checkpoint": {
            "bytes": model.checkpoint_bytes,
            "seconds": round(model.checkpoint_bytes / (writers * WRITE_GB_S * 1e9), 1),
            "store_gib": _gib(model.checkpoint_bytes * (job.checkpoint.keep + 1)),
        },
        "trainer_disk_gib": _gib(
            2 * parameter_shapes.parameters + (0 if job.checkpoint.store else model.checkpoint_bytes / writers)
        ),
        "history_bytes": history_bytes(job),
        "kept_release_bytes": _kept_release_bytes(model),
        "price_per_hour": sum(node.price_per_hour or 0 for node in inventory.nodes),
    }
    if rehearsed:
        report["rehearsal"] = rehearsed.model_dump()
    return report
