"""This sampler's part of the held-out rows. Its answers go nowhere near a shard."""

import asyncio
import logging

from yeto.exchange.entries import Validated, ValidationPart
from yeto.exchange.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.exchange.samples import Group
from yeto.exchange.validations import Findings, add_up, held_out_answers, write_answers, write_findings
from yeto.sampler.rollout import Rollout, RolloutContext, Sampling

log = logging.getLogger(__name__)
_ROWS_PER_REPLICA = 64
"""At a time, so that training prompts get their turn."""


async def answer_rows(
    rollout_context: RolloutContext, rows: StoredRows, numbers: range, release: int
) -> list[tuple[str, Group]]:
    """Sample and score these rows with the job's validation settings. Returns each one's data source and group."""
    settings = rollout_context.job.validation
    sampling = Sampling(settings.answers_per_prompt, settings.temperature, settings.top_p)
    room = asyncio.Semaphore(_ROWS_PER_REPLICA * len(rollout_context.replica_pool.replicas))

    async def answer(number: int) -> tuple[str, Group]:
        async with room:
            row = await asyncio.to_thread(rows.__getitem__, number)
            group = await Rollout(rollout_context, row, sampling, number, release).group(number)
        if group.dropped:
            log.warning("leaving out the held-out %s", group.dropped)
        return row.data_source, group

    return await asyncio.gather(*map(answer, numbers))


async def validate(journal: Journal, rollout_context: RolloutContext, part: ValidationPart, release: int) -> None:
    dataset = journal.state.spec.held_out
    if dataset:  # a later launch may have taken it away
        numbers = range(part.part, dataset.rows, part.parts)
        rows = StoredRows(journal.run, dataset)
        groups = await answer_rows(rollout_context, rows, numbers, release)
        answers = await asyncio.to_thread(held_out_answers, rows, [group for _, group in groups])
        await asyncio.to_thread(write_answers, journal.run, part, answers)
        await asyncio.to_thread(write_findings, journal.run, Findings(part=part, release=release, sums=add_up(groups)))
    await asyncio.to_thread(journal.append, lambda _: Validated(part=part))
