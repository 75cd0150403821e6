"""Scores the BF16 weights on the cards of a sampler that serves a quantized format.

Those are the weights that a user takes away, and rounding alone can move a score by more than training does.
"""

import asyncio
import dataclasses
import logging
import shutil

from yeto.exchange.assignment import WorkerContext, island_folder
from yeto.exchange.entries import Validated, ValidationPart
from yeto.exchange.records import Malformed
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.mirror import LocalRelease, Mirror
from yeto.exchange.validations import Findings, write_findings
from yeto.sampler.process import CannotStart
from yeto.sampler.replica import ProbeMissed
from yeto.sampler.replica_pool import ReplicaPool
from yeto.sampler.rollout import RolloutContext
from yeto.sampler.validation import validate

log = logging.getLogger(__name__)


async def _serve_and_validate(
    context: WorkerContext, rollout_context: RolloutContext, part: ValidationPart, release: LocalRelease
) -> None:
    tolerance = rollout_context.job.release.tolerance("bf16")
    replicas = [replica.stand_in("bf16", tolerance) for replica in rollout_context.replica_pool.replicas]
    pool = ReplicaPool(replicas, interrupts=False)

    async def answer() -> None:
        await pool.swap_to(release)
        await validate(context.journal, dataclasses.replace(rollout_context, replica_pool=pool), part, part.step)

    tasks = [asyncio.create_task(answer()), asyncio.create_task(pool.run())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(replica.stop() for replica in replicas))


async def validate_bf16(context: WorkerContext, rollout_context: RolloutContext, part: ValidationPart) -> None:
    """If the weights cannot be served after all, the run goes on without that figure."""
    journal = context.journal
    folder = island_folder(journal.incarnation) / "bf16"
    try:
        mirror = Mirror(Stream(journal.run.store, journal.run.stream("bf16")), folder)
        release = await asyncio.to_thread(mirror.build, part.key)
        log.info("validating release %d in bf16", part.step)
        async with rollout_context.replica_pool.cards_freed():
            await _serve_and_validate(context, rollout_context, part, release)
    except (Malformed, OSError, CannotStart, ProbeMissed) as problem:
        log.warning("the BF16 weights of step %d are not scored: %s", part.step, problem)
        findings = Findings(part=part, release=part.step, problem=str(problem))
        await asyncio.to_thread(write_findings, journal.run, findings)
        await asyncio.to_thread(journal.append, lambda _: Validated(part=part))
    finally:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
