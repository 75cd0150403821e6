"""`python -m yeto.sampler.evaluation`: one sampler's share of `yeto rl eval`. Its request comes on stdin."""

import asyncio
import functools
import sys
import tempfile
from pathlib import Path

from yeto.errors import YetoError
from yeto.exchange.nodes.assignment import run_folder
from yeto.exchange.prompts import StoredRows, read_image
from yeto.exchange.releases.mirror import LocalRelease
from yeto.exchange.validation.evaluations import EvaluationRequest, EvaluationRun
from yeto.processes import adopt_orphans, die_with_parent, run_worker, sweep_descendants
from yeto.sampler.rollouts.generation import RolloutContext
from yeto.sampler.rollouts.prompts import Prompter
from yeto.sampler.validation import answer_rows
from yeto.serving.client import engine_session
from yeto.serving.replica import Replica, Settings
from yeto.serving.replica_pool import ReplicaPool
from yeto.store.factory import WORKER_PATIENCE, open_store
from yeto.tasks.environments.sessions import Environments
from yeto.tasks.rewards.dispatch import Rewards
from yeto.tasks.tools import ToolRunner


async def _answer(request: EvaluationRequest, run: EvaluationRun, pool: ReplicaPool) -> None:
    job = request.job
    prompter = Prompter(job, ToolRunner(job, request.functions))
    await prompter.prepare()
    rewards = Rewards(job, request.functions, patient=True, samplers=request.parts)
    environments = Environments(job, request.functions)
    images = functools.partial(read_image, run)
    context = RolloutContext(
        job, request.plan.context, pool, rewards, prompter, images, request.plan.abilities, environments
    )

    await pool.swap_to(LocalRelease.of_folder(Path(request.model_folder), request.format, request.probe))
    numbers = range(request.part, request.dataset.rows, request.parts)
    for _, group in await answer_rows(context, StoredRows(run, request.dataset), numbers, release=0):
        await asyncio.to_thread(run.store.put, run.group_key(group.row), group.encode())


async def _give_up_when_over(run: EvaluationRun) -> None:
    while await asyncio.to_thread(run.store.get, run.over_key) is None:
        await asyncio.sleep(2)
    raise YetoError("The launcher has ended this evaluation.")


async def evaluate(request: EvaluationRequest, links: Path) -> None:
    """Answer this sampler's rows into the store. `links` is a folder for the engines' paths to the model."""
    run = EvaluationRun(open_store(request.store, WORKER_PATIENCE), request.name)
    job = request.job
    settings = Settings("restart", job.release.tolerance(request.format), job.faults.hang_s, probes=bool(request.probe))
    async with engine_session() as session:
        replicas = [
            Replica(plan, settings, session, links / f"engine-{number}")
            for number, plan in enumerate(request.plan.engines)
        ]
        pool = ReplicaPool(replicas, interrupts=False)
        # Only the first of these ends without an error.
        tasks = [
            asyncio.create_task(work) for work in (_answer(request, run, pool), pool.run(), _give_up_when_over(run))
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()


def main() -> None:
    die_with_parent()
    adopt_orphans()
    request = EvaluationRequest.model_validate_json(sys.stdin.read())
    run_folder().mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=run_folder()) as links:
            asyncio.new_event_loop().run_until_complete(evaluate(request, Path(links)))
    finally:
        sweep_descendants()


if __name__ == "__main__":
    run_worker(main)
