"""Plans a job that is named by a command's arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yeto.config.inventory import load_inventory
from yeto.config.job import Job
from yeto.config.job_file import load_job
from yeto.plan.report import make_plan, verl_overrides
from yeto.pool.home import cache_folder


class PlannedJob(NamedTuple):
    job: Job
    report: dict[str, Any]


def plan_job(
    node_inventory: str | Path, job_file: str | Path | None, overrides: Sequence[str], *, verl: bool
) -> PlannedJob:
    inventory = load_inventory(Path(node_inventory))
    job = load_job(Path(job_file or inventory.job), overrides)
    report = make_plan(inventory, job, cache_folder() / "censuses")
    if verl:
        report["verl"] = verl_overrides(report, inventory, job)
    return PlannedJob(job, report)
