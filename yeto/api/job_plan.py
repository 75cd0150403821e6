"""Plans a job that is named by a command's arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yeto.api.job_files import load_inventory_and_job
from yeto.api.run_lookup import store_address
from yeto.api.source_runs import with_runs_exported
from yeto.config.job import Job, model_key
from yeto.config.nodes import Inventory
from yeto.errors import BadInput
from yeto.exchange.journal.journal import Journal
from yeto.exchange.run import find_run
from yeto.plan.inputs import with_judge_placed
from yeto.plan.measured import Measured, read_measured
from yeto.plan.report import make_plan
from yeto.plan.trainer.backends import on_backend
from yeto.plan.verl_overrides import verl_overrides
from yeto.pool.home import cache_folder
from yeto.pool.preflight.known_versions import expected_facts
from yeto.quant.files.checkpoint import CONFIG
from yeto.store.factory import open_store, with_environment


class PlannedJob(NamedTuple):
    job: Job
    report: dict[str, Any]


def _with_a_config_here(job: Job, job_folder: Path, key: str) -> Job:
    """A model that only the nodes have is counted from a copy of its config, in a folder of its name beside the job."""
    name = job.named_models[key]
    if not name or not Path(name).is_absolute() or Path(name).exists():
        return job
    copy = job_folder / Path(name).name
    if not (copy / CONFIG).is_file():
        raise BadInput(
            f"{name}: is not a folder on this machine, and a plan needs its {CONFIG}. "
            f"If only the nodes have it, copy that file to {copy / CONFIG}. Otherwise correct `{model_key(key)}`."
        )
    return job.with_models({key: str(copy)})


def _measured_by(run: str, store: str | None, inventory: Inventory) -> Measured:
    found = find_run(open_store(with_environment(store_address(store, inventory))), run)
    journal = Journal(found, passes_damage=True)
    journal.refresh()
    measured = read_measured(journal)
    if not measured:
        raise BadInput(f"--run {run}: it has taken no step, so it has measured nothing. Wait, or plan without it.")
    return measured


def plan_job(
    node_inventory: str | Path,
    job_file: str | Path | None,
    overrides: Sequence[str],
    *,
    verl: bool,
    rehearse: bool,
    run: str | None = None,
    store: str | None = None,
) -> PlannedJob:
    inventory, job = load_inventory_and_job(node_inventory, job_file, overrides)
    if verl and not job.method.has_samplers:
        raise BadInput(f"--verl: gives the overrides of verl's RL, and this job is {job.algorithm.name}. Leave it out.")
    job, _ = with_runs_exported(job, inventory, store, lambda _: None, continues=[run] if run else [])
    measured = _measured_by(run, store, inventory) if run else None
    named_job = job
    for key in job.named_models:
        job = _with_a_config_here(job, Path(job_file or inventory.job).absolute().parent, key)
    inventory = with_judge_placed(inventory, job)
    report = make_plan(
        inventory,
        job,
        cache_folder() / "censuses",
        rehearse=rehearse,
        facts=expected_facts(inventory),
        measured=measured,
    )
    if job.model != named_job.model:
        report["notes"].append(f"{named_job.model} is not on this machine, so {job.model}/{CONFIG} was counted.")
    if verl:
        # verl's FSDP2 has no expert parallelism, so its settings are planned without.
        sharded = on_backend(job, "fsdp").trainer
        whole_layers = job.model_copy(update={"trainer": sharded.model_copy(update={"expert_parallel": 1})})
        report["verl"] = verl_overrides(make_plan(inventory, whole_layers, cache_folder() / "censuses"), inventory, job)
    return PlannedJob(named_job, report)
