"""This sampler's part of the held-out rows. Its answers go nowhere near a shard."""

import asyncio
import logging

from yeto.exchange.entries import Validated, ValidationPart
from yeto.exchange.journal import Journal
from yeto.exchange.prompts import StoredRows
from yeto.exchange.samples import Group
from yeto.exchange.validations import Findings, add_up, write_findings
from yeto.sampler.rollout import Rollout, RolloutContext, Sampling

log = logging.getLogger(__name__)
_ROWS_PER_REPLICA = 64
"""At a time, so that training prompts get their turn."""


async def validate(journal: Journal, shop: RolloutContext, part: ValidationPart, release: int) -> None:
    dataset = journal.state.spec.held_out
    settings = shop.job.validation
    if dataset:  # a later launch may have taken it away
        rows = StoredRows(journal.run, dataset)
        room = asyncio.Semaphore(_ROWS_PER_REPLICA * len(shop.fleet.replicas))
        sampling = Sampling(settings.answers_per_prompt, settings.temperature, settings.top_p)

        async def answer(number: int) -> tuple[str, Group]:
            async with room:
                row = await asyncio.to_thread(rows.__getitem__, number)
                group = await Rollout(shop, row, sampling, number, release).group(number)
            if group.dropped:
                log.warning("leaving out the held-out %s", group.dropped)
            return row.data_source, group

        groups = await asyncio.gather(*map(answer, range(part.part, dataset.rows, part.parts)))
        await asyncio.to_thread(write_findings, journal.run, Findings(part=part, release=release, sums=add_up(groups)))
    await asyncio.to_thread(journal.append, lambda _: Validated(part=part))
