"""Plans a job that is named by a command's arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yeto.api.reading import load_inventory_and_job
from yeto.api.source_runs import with_runs_exported
from yeto.config.job import Job
from yeto.plan.backends import on_backend
from yeto.plan.report import make_plan, verl_overrides
from yeto.pool.home import cache_folder
from yeto.pool.known_versions import expected_facts


class PlannedJob(NamedTuple):
    job: Job
    report: dict[str, Any]


def plan_job(
    node_inventory: str | Path,
    job_file: str | Path | None,
    overrides: Sequence[str],
    *,
    verl: bool,
    rehearse: bool = False,
) -> PlannedJob:
    inventory, job = load_inventory_and_job(node_inventory, job_file, overrides)
    job, _ = with_runs_exported(job, inventory, None, lambda _: None)
    report = make_plan(inventory, job, cache_folder() / "censuses", rehearse=rehearse, facts=expected_facts(inventory))
    if verl:
        # verl's FSDP2 has no expert parallelism, so its settings are planned without.
        sharded = on_backend(job, "fsdp").trainer
        whole_layers = job.model_copy(update={"trainer": sharded.model_copy(update={"expert_parallel": 1})})
        report["verl"] = verl_overrides(make_plan(inventory, whole_layers, cache_folder() / "censuses"), inventory, job)
    return PlannedJob(job, report)
