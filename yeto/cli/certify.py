"""`yeto nodes certify`."""

import contextlib
import enum
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from yeto import __version__
from yeto.api.values import json_text
from yeto.cli.options import InventoryOption, StoreOption
from yeto.cli.output import JsonOption, print_json, say, show
from yeto.cli.views import preflight_text
from yeto.errors import YetoError, some

if TYPE_CHECKING:
    from yeto.config.nodes import Inventory
    from yeto.exchange.journal.journal import Journal

_SHARED_KEYS = ("name", "role", "family", "card", "cards", "hbm_gib", "host_memory_gib", "fabric", "runtime", "format")
_LOG_LINES = 300


class _Backend(str, enum.Enum):
    fsdp = "fsdp"
    megatron = "megatron"


def _trainer_settings(backend: _Backend | None, inventory: "Inventory") -> dict[str, object]:
    from yeto.config.job_file import load_job
    from yeto.plan.trainer.layouts import steady_divisor

    name = backend.value if backend else "fsdp"
    if not backend:
        with contextlib.suppress(YetoError):  # nodes are often certified before there is a job
            name = load_job(inventory.job).trainer.backend
    if name == "fsdp":
        return {}
    ranks = steady_divisor(inventory.trainer, len(inventory.trainer.working))
    return {"backend": name, "pipeline_parallel": math.gcd(ranks, 2)}


def _comparison_checks(comparisons: dict[str, dict[str, Any]]) -> dict[str, bool]:
    return {
        f"Megatron computes {model} as transformers does, with the layers of {found['layers']}: log-probs differ by "
        f"{found['logprob_gap']:.1g}, and gradients by {found['gradient_gap']:.1g}": found["ok"]
        for model, found in comparisons.items()
    }


def _outcome(journal: "Journal", inventory: "Inventory") -> dict[str, Any]:
    import asyncio

    from yeto.cli.watch import follow
    from yeto.exchange.metrics import read_metrics
    from yeto.pool.shutdown import clear_nodes, end_run
    from yeto.report.audit import audit_run
    from yeto.report.logs import LogReader
    from yeto.report.status import read_status

    try:
        follow(journal, say)
    finally:
        asyncio.run(clear_nodes(journal.run, end_run(journal, say, at_once=True), inventory))
    status = read_status(journal)
    audit = audit_run(journal)
    metrics = read_metrics(journal.run, range(1, status.step + 1))
    samplers = [island for island in status.islands if island.role == "sampler" and island.nodes]
    checks = {
        "the trainer took every step": status.state == "finished",
        "the weights moved": any(record.get("actor/grad_norm") for record in metrics),
        "each engine loaded, changed weights and passed the probe": all(sampler.release for sampler in samplers),
        "nothing had to be restarted": not any(island.restarts for island in status.islands),
        "a checkpoint was saved": status.checkpoint is not None,
        "the audit is clean": audit.ok,
    }
    lines = [f"[{line.island}@{line.node}] {line.text}" for line in LogReader(journal.run, None).new_lines()]
    outcome = {"checks": checks, "error": status.reason, "islands": status.islands, "metrics": metrics}
    return outcome | {"ok": all(checks.values()), "log": lines[-_LOG_LINES:]}


def _show_kernels(kernels: dict[str, dict[str, str]]) -> None:
    nodes_by_choice = defaultdict(list)
    for node, calls in kernels.items():
        for operation, call in calls.items():
            nodes_by_choice[operation.replace("_", " "), call].append(node)
    for (operation, call), nodes in nodes_by_choice.items():
        show(f"kernel  {operation} on {some(nodes)}: {call}")


def certify(
    node_inventory: InventoryOption,
    store: StoreOption = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("yeto-certificate.json"),
    as_json: JsonOption = False,
    backend: Annotated[
        _Backend | None,
        typer.Option(case_sensitive=False, help="The trainer's. The default is that of the inventory's job."),
    ] = None,
) -> None:
    """Take a tiny MoE model through the whole loop on your cards, and write a report without secrets.

    Example: yeto nodes certify --node-inventory nodes.yaml
    """
    from yeto.api.run_lookup import store_address
    from yeto.config.inventory import load_inventory
    from yeto.config.job_file import load_job
    from yeto.exchange.journal.journal import Journal
    from yeto.plan.inputs import read_inputs
    from yeto.plan.tiny_model import write_tiny_job
    from yeto.pool.home import cache_folder
    from yeto.pool.launcher import Launcher, new_run_name
    from yeto.pool.preflight.stages import Preflight
    from yeto.pool.rentals import require_own_nodes
    from yeto.pool.slurm import with_allocated_hosts
    from yeto.store.factory import with_environment

    inventory = load_inventory(node_inventory).with_only(["trainer", "sampler"])
    require_own_nodes(inventory)
    inventory = with_allocated_hosts(inventory, say)
    address = with_environment(store_address(store, inventory))
    nodes = [node.model_dump(include=set(_SHARED_KEYS)) for node in inventory.nodes]
    report: dict[str, Any] = {
        "format_version": 1,
        "yeto": __version__,
        "ok": False,
        "store": address.scheme,
        "nodes": nodes,
    }
    output.touch()  # better to learn now that it can't be written

    def note(preflight: Preflight) -> None:
        say(preflight_text(preflight))
        report["versions"] = {
            name: node_report.info.versions for name, node_report in preflight.reports.items() if node_report.info
        }

        report["kernels"] = {name: node.kernels for name, node in preflight.reports.items() if node.kernels}
        if preflight.megatron_comparisons:
            report["megatron"] = preflight.megatron_comparisons

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(lambda: output.write_text(json_text(report) + "\n", encoding="utf-8"))
        samplers = sum(len(island.members) for island in inventory.samplers)
        job = load_job(write_tiny_job(Path(scratch), samplers, _trainer_settings(backend, inventory)))
        try:
            inputs = read_inputs(job, inventory, cache_folder() / "censuses")
            launcher = Launcher(inventory, inputs, address, f"certify-{new_run_name()}", say, note, tries_kernels=True)
            report |= _outcome(Journal(launcher.launch()), inventory)
            report["checks"] |= _comparison_checks(report.get("megatron", {}))
            report["ok"] = all(report["checks"].values())
        except YetoError as error:
            report["error"] = str(error)
    if as_json:
        print_json(report)
        raise typer.Exit(0 if report["ok"] else 1)
    _show_kernels(report.get("kernels", {}))
    for island in report.get("islands", []):
        if island.reload:
            how = "change in place" if island.reload == "in-place" else "change by a restart"
            show(f"weights on {island.name} {how}. {island.proof_failure or ''}".rstrip())
    for check, passed in report.get("checks", {}).items():
        show(f"{'ok    ' if passed else 'FAILED'}  {check}")
    if not report["ok"]:
        raise YetoError(f"{report.get('error') or 'A check failed.'}\nThe report is in {output}.")
    show(f"These nodes pass. The report is in {output}.")
