"""An inventory and its job, each of which says what the other needs."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from yeto.api.locating import store_address
from yeto.config.inventory import load_inventory
from yeto.config.job import Job
from yeto.config.job_file import load_job
from yeto.config.nodes import Inventory
from yeto.config.schema import is_name
from yeto.errors import BadInput
from yeto.exchange.journal import Journal
from yeto.exchange.run import Run
from yeto.pool.home import cache_folder
from yeto.store.opening import open_store, with_environment


def _with_a_trainer(path: Path) -> Inventory:
    return load_inventory(path, needed_roles=["trainer"])


def _has_a_sampler(inventory: Inventory) -> bool:
    return any(island.working for island in inventory.samplers)


def load_inventory_for_its_job(path: Path) -> Inventory:
    """It needs no sampler if the job that it names is sft."""
    with contextlib.suppress(BadInput):  # the plain reading below lists all of its faults
        inventory = _with_a_trainer(path)
        if _has_a_sampler(inventory) or (not inventory.samplers and load_job(inventory.job).is_sft):
            return inventory
    return load_inventory(path)


def load_inventory_and_job(
    node_inventory: str | Path, job_file: str | Path | None, overrides: Sequence[str]
) -> tuple[Inventory, Job]:
    """Nodes whose role the job has no use for are left alone."""
    inventory = _with_a_trainer(Path(node_inventory))
    job = load_job(Path(job_file or inventory.job), overrides)
    if job.is_sft:
        return inventory.without_samplers(), job
    if not _has_a_sampler(inventory):
        load_inventory(inventory.path)  # it refuses, and names the place
    return (inventory if job.teacher else inventory.with_only(["trainer", "sampler"])), job


def with_runs_exported(job: Job, inventory: Inventory, store: str | None, say: Callable[[str], None]) -> Job:
    """A `model` or a `teacher` that names a run in the store becomes a folder with that run's last BF16 weights."""
    folders = {}
    for key, name in (("model", job.model), ("teacher", job.teacher)):
        if name and is_name(name) and (store or inventory.store):
            journal = Journal(Run(open_store(with_environment(store_address(store, inventory))), name))
            if journal.refresh().launch:
                folders[key] = str(_exported(journal, key, say))
    return job.model_copy(update=folders)


def _exported(journal: Journal, key: str, say: Callable[[str], None]) -> Path:
    from yeto.report.export import export_release

    name = journal.run.name
    state = journal.state
    release = state.releases.get("bf16")
    if not state.end or not release or release.step < state.spec.first_step:
        raise BadInput(f"{key}: the run {name} has not ended with trained weights. Wait for it, or stop it.")
    folder = cache_folder() / "exports" / f"{name}-{release.step}-{release.digest[:12]}"
    if not folder.exists():
        say(f"Fetching step {release.step} of the run {name}, as the {key}, to {folder}.")
        export_release(journal, folder, "bf16", None)
    return folder
