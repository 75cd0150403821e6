"""The stages of a launch: read the inputs, start the run, and clear up after its end."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.api.job_files import load_inventory_and_job
from yeto.api.run_lookup import store_address
from yeto.api.source_runs import with_runs_exported
from yeto.config.checks import parse_checks
from yeto.config.files.schema import NAME_RULE, is_name
from yeto.config.job_file import job_warnings
from yeto.config.nodes import Inventory
from yeto.config.secrets import MASK
from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput, YetoError, quoted, some
from yeto.exchange.journal.journal import Journal
from yeto.exchange.nodes.facts import NodeFacts
from yeto.exchange.run import Run
from yeto.plan.inputs import Inputs, read_inputs, with_judge_placed
from yeto.plan.model_check import model_check_notes
from yeto.plan.origins import parse_origin
from yeto.plan.placement import plan_launch, plan_workers, quantization_notes, role_notes, shown_worker
from yeto.pool.deploy.containers import container_arguments
from yeto.pool.home import cache_folder
from yeto.pool.launcher import Launcher, new_run_name
from yeto.pool.preflight import known_versions
from yeto.pool.preflight.stages import Preflight, Say
from yeto.pool.shutdown import clear_nodes
from yeto.report.samples import shown_truth
from yeto.report.status import Status, read_status
from yeto.serving.engines import kind_of
from yeto.store.factory import with_environment


@dataclass(frozen=True)
class PreparedLaunch:
    name: str
    inventory: Inventory
    inputs: Inputs
    address: StoreAddress
    origin: str | None = None


def prepare_launch(
    node_inventory: str | Path,
    job_file: str | Path | None,
    run: str | None,
    store: str | None,
    overrides: Sequence[str],
    say: Say,
    *,
    origin: str | None,
    skip_checks: Sequence[str],
) -> PreparedLaunch:
    """Read and check everything that needs no node and no store."""
    if run is not None and not is_name(run):
        raise BadInput(f"--run {quoted(run)}: a run's name {NAME_RULE}.")
    continues = [run] if run else []
    if origin is not None:
        continues.append(parse_origin(origin)[0])
    inventory, job = load_inventory_and_job(node_inventory, job_file, overrides)
    inventory = inventory.skipping(parse_checks(list(skip_checks)))
    address = with_environment(store_address(store, inventory))
    job, source_runs = with_runs_exported(job, inventory, store, say, continues=continues)
    inventory = with_judge_placed(inventory, job)
    inputs = read_inputs(job, inventory, cache_folder() / "censuses")
    inputs.source_runs = source_runs
    for warning in [*job_warnings(job), *inputs.data.warnings]:
        say(f"warning: {warning}")
    return PreparedLaunch(run or new_run_name(), inventory, inputs, address, origin)


def describe_launch(prepared: PreparedLaunch) -> dict[str, Any]:
    """What a dry run shows."""
    inventory = prepared.inventory
    inputs = prepared.inputs
    spec = plan_launch(inventory, inputs)
    known_facts = {node.name: known_versions.recall(node) for node in inventory.nodes}
    workers = plan_workers(inventory, inputs, spec, {name: facts or NodeFacts() for name, facts in known_facts.items()})
    store = prepared.address.model_dump(exclude_none=True)
    if prepared.address.credentials_command:
        store["credentials_command"] = MASK
    nodes = [
        {
            "name": node.name,
            "ssh": node.ssh,
            "container": container_arguments(node),
            "own_variables": sorted(node.env),  # their values may be secrets
            "workers": list(map(shown_worker, workers[node.name])),
        }
        for node in inventory.nodes
    ]
    first_row = next(inputs.data.rows.decoded())
    return {
        "job": spec.job.model_dump(mode="json"),
        "prompts": inputs.data.rows.dataset.rows,
        "held_out": spec.held_out.rows if spec.held_out else 0,
        "left_out": dict(inputs.data.left_out),
        "first_row": {
            "as_the_model_sees_it": inputs.first_prompt,
            **({"learned": inputs.first_lessons} if inputs.first_lessons else {}),
            **first_row,
            "ground_truth": shown_truth(first_row["ground_truth"]),
        },
        "offload": spec.offload,
        "islands": [island.model_dump() for island in spec.islands],
        "grid": spec.grid,
        "price_per_hour": sum(node.price_per_hour or 0 for node in inventory.nodes),
        "deferred": inputs.deferred,
        "notes": [*model_check_notes(inputs.model_check, inventory), *role_notes(inventory)],
        "quantization": next(iter(quantization_notes(spec)), None),
        "nodes": nodes,
        "store": store,
        "assumed": _assumptions(prepared, {name for name, facts in known_facts.items() if facts}),
    }


def _assumptions(prepared: PreparedLaunch, checked_nodes: set[str]) -> list[str]:
    """Where the launch may yet differ from the dry run."""
    vllm_islands = [island for island in prepared.inventory.samplers if not kind_of(island).comes_with_yeto]
    vllm_nodes = dict.fromkeys(member.node.name for island in vllm_islands for member in island.members)
    unchecked = [name for name in vllm_nodes if name not in checked_nodes]
    assumptions = []
    if unchecked:
        assumptions.append(f"that {some(unchecked)} has a current vLLM. After `yeto nodes check`, its own counts")
    if vllm_islands and not prepared.inputs.config:
        assumptions.append(
            "that the model is an MoE, for the samplers' formats. Its config.json is not on this machine"
        )
    if prepared.origin:
        assumptions.append("no --from, for `epochs`, the held-out rows and the formats. Only the launch reads that run")
    return assumptions


def launcher_for(
    prepared: PreparedLaunch, say: Say, show_preflight: Callable[[Preflight], None] = lambda _: None
) -> Launcher:
    return Launcher(
        prepared.inventory,
        prepared.inputs,
        prepared.address,
        prepared.name,
        say,
        show_preflight,
        origin=prepared.origin,
    )


def _data_text(inputs: Inputs) -> str:
    data = inputs.data
    notes = [f"{data.held_out.dataset.rows:,} held out"] if data.held_out else []
    notes += [f"{count:,} left out as {reason}" for reason, count in data.left_out.items()]
    method = inputs.job.method
    prompts = f"{data.rows.dataset.rows:,} {'prompts' if method.has_samplers else method.source}"
    return f"{prompts} ({'; '.join(notes)})" if notes else prompts


def start_run(prepared: PreparedLaunch, say: Say, show_preflight: Callable[[Preflight], None] = lambda _: None) -> Run:
    """Check the nodes, and return once every node agent is up."""
    inputs = prepared.inputs

    def announce() -> None:
        job = inputs.job
        model = inputs.source_runs["model"].run if "model" in inputs.source_runs else job.model
        length = f"up to step {job.steps}" if prepared.origin else f"for {job.steps} steps"
        say(f"Run {prepared.name}: {model} on {_data_text(inputs)}, {length}. Checking the nodes.")

    run = launcher_for(prepared, say, show_preflight).launch(announce)
    spec = Journal(run, passes_damage=True).refresh().spec
    if prepared.origin and spec.origin:
        place = f"of {spec.origin.run} at step {spec.origin.checkpoint.step}"
        if spec.origin.release:
            say(f"It starts from the {spec.origin.release[0]} release {place}, with a fresh optimizer.")
        else:
            say(f"It starts from the checkpoint {place}.")
    if len({island.format for island in spec.islands if island.format}) > 1:
        say(
            f"The samplers' formats differ. The trainer follows {spec.grid or 'no'} grid, "
            "and `status` has each island's KL."
        )
    return run


def conclude(journal: Journal, status: Status, inventory: Inventory, say: Say) -> Status:
    """If the run has ended, wait until it has left its nodes. Raises if it failed."""
    run = journal.run
    if status.has_ended:
        for node in asyncio.run(clear_nodes(run, journal.state, inventory)):
            say(
                f"warning: {node} did not confirm that the run has left it. "
                f"Once it is back, run `yeto rl stop {run.name}`."
            )
        status = read_status(journal)
    if status.state == "failed":
        raise YetoError(f"The run {run.name} failed. {status.reason}")
    return status
