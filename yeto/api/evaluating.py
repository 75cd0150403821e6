"""Scores a model with an inventory's samplers."""

import asyncio
import json
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml

from yeto.api.locating import open_journal, store_address
from yeto.api.reading import with_runs_exported
from yeto.config.inventory import load_inventory
from yeto.config.job import Format, Job
from yeto.config.job_file import load_job
from yeto.config.nodes import Inventory
from yeto.errors import BadInput, YetoError, suggestion
from yeto.exchange.evaluations import EvaluationRun
from yeto.exchange.prompts import StoredRows
from yeto.exchange.run import STREAMS
from yeto.exchange.samples import Answer, Group
from yeto.exchange.validations import held_out_answers
from yeto.families import Scheme
from yeto.plan.inputs import model_folder, read_inputs
from yeto.plan.placement import plan_islands
from yeto.pool.evaluating import Evaluator
from yeto.pool.home import cache_folder
from yeto.pool.launching import new_run_name
from yeto.pool.preflight import Say
from yeto.pool.renting import require_own_nodes
from yeto.pool.slurm import with_allocated_hosts
from yeto.quant.checkpoint import read_config
from yeto.quant.convert import requant
from yeto.quant.quantization_config import stored_format
from yeto.report.export import export_release
from yeto.store.opening import open_store, with_environment

_ONLY_FOR_TRAINING: dict[str, Any] = {
    **dict.fromkeys(("epochs", "algorithm", "release", "trainer", "teacher", "lora"), True),
    "rollout": {"answers_per_prompt"},
}


def evaluate_step(
    node_inventory: str | Path,
    job_file: str | Path | None,
    run: str | None,
    step: int | str | None,
    format: str | None,
    store: str | None,
    overrides: Sequence[str],
    say: Say,
    output: str | Path | None,
) -> dict[str, Any]:
    """The default job is the run's own."""
    journal = open_journal(run, store, node_inventory)
    if not job_file and not journal.refresh().spec.job.is_scored:
        raise BadInput(f"The run {journal.run.name} has no reward to score with. Give --job a job that has one.")
    with tempfile.TemporaryDirectory(prefix="yeto-eval-") as scratch:
        model = Path(scratch, "model")
        say(f"Fetching the weights of {journal.run.name}.")
        exported = export_release(journal, model, (format or "bf16").lower(), step)
        if not job_file:
            job = journal.state.spec.job
            written = job.model_dump(exclude_defaults=True, exclude=_ONLY_FOR_TRAINING)
            job_file = Path(scratch, "job.yaml")
            job_file.write_text(yaml.safe_dump(written), encoding="utf-8")
        scores = evaluate_model(node_inventory, job_file, model, None, store, overrides, say, output)
    return scores | {"model": f"{journal.run.name}:{exported.step}", "run": journal.run.name, "step": exported.step}


def evaluate_model(
    node_inventory: str | Path,
    job_file: str | Path | None,
    model: str | Path | None,
    format: str | None,
    store: str | None,
    overrides: Sequence[str],
    say: Say,
    output: str | Path | None = None,
) -> dict[str, Any]:
    if output and (Path(output).exists() or not Path(output).absolute().parent.is_dir()):
        raise BadInput(f"--output {output}: must be a new file, in a folder that exists.")
    inventory = load_inventory(Path(node_inventory), needed_roles=["sampler"]).with_only(["sampler"])
    require_own_nodes(inventory)
    inventory = with_allocated_hosts(inventory, say)
    if model:
        overrides = [*overrides, f"model={json.dumps(str(model), ensure_ascii=False)}"]
    job = load_job(Path(job_file or inventory.job), overrides)
    if not job.is_scored:
        raise BadInput(f"{job_file or inventory.job}: has no reward to score with. Give --job one that has.")
    address = with_environment(store_address(store, inventory))
    job = with_runs_exported(job, inventory, store, say)

    config = read_config(model_folder(job.model))
    served_format = _served_format(job.model, stored_format(config), format)
    samplers = _samplers_only(inventory, served_format, config)
    run = EvaluationRun(open_store(address), new_run_name())
    with tempfile.TemporaryDirectory(prefix="yeto-eval-") as scratch:
        served_job = job
        if served_format != stored_format(config):
            served_job = _with_quantized_model(job, served_format, Path(scratch), say)
        inputs = read_inputs(served_job, samplers, cache_folder() / "censuses", trains=False)
        rows = inputs.data.held_out or inputs.data.rows
        say(f"Scoring {job.model} in {served_format} on {rows.dataset.rows:,} rows.")
        asyncio.run(Evaluator(samplers, inputs, rows, served_format, address, run, say).answer_all_rows())

    groups = run.read_groups(rows.dataset.rows)
    if not any(group.answers for group in groups):
        raise YetoError(f"Every row was dropped. The first was {groups[0].dropped}")
    stored_rows = StoredRows(run, rows.dataset)
    if output:
        lines = (answer.model_dump_json() + "\n" for answer in held_out_answers(stored_rows, groups))
        Path(output).write_text("".join(lines), encoding="utf-8")
    by_source = defaultdict(list)
    for group in groups:
        by_source[stored_rows[group.row].data_source].append(group)
    return {
        "model": job.model,
        "format": served_format,
        **_scores(groups),
        "data_sources": {source: _scores(source_groups) for source, source_groups in by_source.items()},
        "stored_at": f"{address.url}/{run.folder}/answers",
    }


def _served_format(model: str, stored: str, asked: str | None) -> Format:
    wanted = (asked or stored).lower()
    if wanted not in STREAMS:
        raise BadInput(f"There is no format {wanted!r}. {suggestion(wanted, STREAMS)}")
    if stored not in ("bf16", wanted):
        raise BadInput(f"{model}: is stored in {stored}, and cannot be served in {wanted}. Leave out --format.")
    return cast(Format, wanted)


def _samplers_only(inventory: Inventory, format: Format, config: dict[str, Any]) -> Inventory:
    islands = [
        replace(island, format=format, members=island.working) for island in inventory.samplers if island.working
    ]
    names = {member.node.name for island in islands for member in island.members}
    samplers = replace(inventory, islands=islands, nodes=[node for node in inventory.nodes if node.name in names])
    for island in plan_islands(samplers, config):
        if island.nodes_per_replica > 1:
            raise BadInput(
                f"{inventory.path}: a replica of the island {island.name!r} would span {island.nodes_per_replica} "
                "nodes, and an evaluation needs each on one node. Choose a smaller --format, or larger nodes."
            )
    return samplers


def _with_quantized_model(job: Job, format: Format, scratch: Path, say: Say) -> Job:
    say(f"Converting {job.model} to {format}.")
    requant(job.model, scratch / "model", scheme=cast(Scheme, format))
    return job.model_copy(update={"model": str(scratch / "model")})


def _measures(answer: Answer) -> dict[str, float]:
    extras = {f"reward_extra/{name}": value for name, value in answer.extras.items()}
    return {"reward": answer.reward, **extras, "response_length": answer.length, "turns": 1 + answer.tool_turns}


def _scores(groups: list[Group]) -> dict[str, Any]:
    """One row's answers are not independent, so each standard error is taken over the rows' means."""
    row_means: dict[str, list[float]] = defaultdict(list, reward=[])
    for group in groups:
        measures = list(map(_measures, group.answers))
        for name in dict.fromkeys(name for measure in measures for name in measure):
            row_means[name].append(statistics.fmean(measure[name] for measure in measures if name in measure))
    scores: dict[str, Any] = {}
    for name, means in row_means.items():
        scores[f"{name}/mean"] = statistics.fmean(means) if means else None
        scores[f"{name}/standard_error"] = statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
    rows = len(row_means["reward"])
    return scores | {
        "rows": rows,
        "answers": sum(len(group.answers) for group in groups),
        "dropped": len(groups) - rows,
    }
