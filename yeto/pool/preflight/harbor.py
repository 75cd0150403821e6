"""Checks a job's Harbor tasks on the sampler nodes, before its rows are settled, and leaves out the broken ones."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from yeto.config.harbor import harbor_names
from yeto.config.job import Job
from yeto.config.nodes import Inventory
from yeto.errors import BadInput, YetoError, last_lines, some
from yeto.exchange.prompts import EncodedRows
from yeto.plan.inputs import Inputs
from yeto.pool.home import cache_folder
from yeto.pool.preflight.node_checks import NodeReport
from yeto.pool.preflight.stages import Preflight, Say
from yeto.pool.remote import Remote, open_pool
from yeto.tasks.data.preprocess import HELD_OUT, Data, note_source
from yeto.tasks.harbor.check import CheckReply, CheckRequest, Verdict
from yeto.tasks.harbor.folders import BROKEN, named
from yeto.tasks.harbor.task import Task, task_in

_BATCH = 64
"""The tasks that a node gets at a time. A launch that is interrupted keeps the results of whole batches."""


class _Verdicts:
    """By a task's digest and the job's settings. Lasting ones are kept in this machine's cache."""

    def __init__(self, job: Job) -> None:
        self._settings = (
            job.sandbox.model_dump_json(exclude={"timeout_s", "image"}, exclude_defaults=True) if job.sandbox else "{}"
        )
        self._known: dict[Path, Verdict] = {}

    def _file(self, task: Task) -> Path:
        return cache_folder() / "harbor" / hashlib.sha256(f"{task.digest} {self._settings}".encode()).hexdigest()[:32]

    def get(self, task: Task) -> Verdict | None:
        file = self._file(task)
        try:
            return self._known.get(file) or Verdict.model_validate_json(file.read_bytes())
        except (OSError, ValidationError):
            return None

    def put(self, task: Task, verdict: Verdict) -> None:
        file = self._file(task)
        self._known[file] = verdict
        if verdict.is_lasting:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(verdict.model_dump_json())


async def _check_on_nodes(tasks: list[Task], job: Job, inventory: Inventory, verdicts: _Verdicts, say: Say) -> None:
    samplers = {member.node.name for island in inventory.samplers for member in island.members}
    size = min(_BATCH, -(-len(tasks) // len(samplers)))
    total = len(tasks)

    async def work(report: NodeReport, remote: Remote) -> None:
        while tasks:
            batch = [tasks.pop() for _ in tasks[:size]]
            stdin = CheckRequest(config=job.sandbox, tasks=batch).model_dump_json()
            arguments = {"commands": [["{python}", "-m", "yeto.tasks.harbor.check"]], "seconds": 86_400, "stdin": stdin}
            [result] = await remote.call("run", arguments, variables=report.node.env, seconds=None)
            if result["status"] != 0:
                raise YetoError(f"yeto's code does not run there:\n{last_lines(result['output'], 6)}")
            reply = CheckReply.model_validate_json(result["output"].strip().rpartition("\n")[2])
            if reply.problem:
                raise YetoError(reply.problem)
            for task, verdict in zip(batch, reply.verdicts, strict=True):
                verdicts.put(task, verdict)
            if tasks:
                say(f"{1 - len(tasks) / total:.0%} of the tasks have been checked or are being checked.")

    async with open_pool(inventory.nodes, inventory.ssh_config) as remotes:
        preflight = Preflight(inventory, remotes, None, say)
        await preflight.inspect(may_be_busy=set(remotes))
        preflight.require_passed()
        await preflight.deploy(None)
        preflight.require_passed()
        await preflight.on_each(work, samplers)
        preflight.require_passed()


def _without_broken(data: Data, rows: EncodedRows, verdicts: _Verdicts, broken: list[str]) -> EncodedRows:
    is_held_out = rows is data.held_out
    kept = EncodedRows()
    for row in rows.decoded():
        task = task_in(row["ground_truth"])
        verdict = task and verdicts.get(task)
        if task and verdict and verdict.problem:
            broken.append(f"The task {task.name} of {row['data_source']} is left out: {verdict.problem}.")
            data.leave_out(row, (HELD_OUT if is_held_out else "") + BROKEN, is_held_out=is_held_out)
        elif task and verdict:
            checked = task.model_copy(update={"needs_processes": verdict.needs_processes})
            kept.add(row | {"ground_truth": checked.as_truth()})
        else:
            kept.add(row)
    return kept


def _choose_rows_to_try(job: Job, data: Data) -> None:
    """The preflight must not try a harness on a broken task."""
    data.trials.clear()
    data.first_of_sources.clear()
    sources = set()
    for row in _all_rows(data):
        if row["data_source"] not in sources:
            sources.add(row["data_source"])
            note_source(job, data, "A row", row)


def _all_rows(data: Data) -> Iterator[dict[str, Any]]:
    return (row for rows in (data.rows, data.held_out) if rows for row in rows.decoded())


def _leave_out_broken(job: Job, data: Data, verdicts: _Verdicts, say: Say) -> None:
    broken: list[str] = []
    has_one_set = data.held_out is data.rows  # as in an evaluation of a run
    held_out = data.held_out and _without_broken(data, data.held_out, verdicts, broken)
    data.rows = held_out if held_out and has_one_set else _without_broken(data, data.rows, verdicts, broken)
    data.held_out = held_out
    lines = named(broken)
    if broken and not (job.sandbox and job.sandbox.network):
        lines.append("Tasks have no network. If their solutions or tests download something, set sandbox.network.")
    counts = Counter(row["data_source"] for row in data.rows.decoded())
    emptied = [share.source for share in data.shares if not counts[share.source]]
    if not counts or emptied or (held_out and not held_out.dataset.rows):
        what = some(emptied) or ("the validation" if counts else "the data")
        raise BadInput("\n".join([*lines, f"No task of {what} is left. Mend them."]))
    data.shares = [share.model_copy(update={"rows": counts[share.source]}) for share in data.shares]
    _choose_rows_to_try(job, data)
    for line in lines:
        say(f"warning: {line}")


def check_harbor_tasks(inputs: Inputs, inventory: Inventory, say: Say) -> None:
    """Change `inputs` to hold only tasks that work. No node is contacted if all have been checked before."""
    job = inputs.job
    if not harbor_names(job):
        return
    data = inputs.data
    verdicts = _Verdicts(job)
    found = (task_in(row["ground_truth"]) for row in _all_rows(data))
    tasks = {(task.name, task.digest): task for task in found if task}.values()
    unchecked = [task for task in tasks if verdicts.get(task) is None]
    if unchecked:
        say(f"Checking {len(unchecked):,} Harbor tasks: each solution must score 1, and doing nothing 0.")
        distinct = {task.digest: task for task in unchecked}  # some differ only in their instruction
        asyncio.run(_check_on_nodes(list(distinct.values()), job, inventory, verdicts, say))
    unsolved = [task.name for task in tasks if not task.solution.files]
    if unsolved:
        say(f"warning: these tasks have no solution/solve.sh, so nothing shows that they can score: {some(unsolved)}.")
    _leave_out_broken(job, data, verdicts, say)
    inputs.count_steps()
