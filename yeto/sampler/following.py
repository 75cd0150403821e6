"""Keeps a node's replicas on the newest release of their stream. They share one download."""

import asyncio
import logging

from yeto.config.job import Format
from yeto.exchange.assignment import WorkerContext, island_folder
from yeto.exchange.entries import Damaged
from yeto.exchange.records import Malformed
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.releases.mirror import Mirror
from yeto.sampler.replica import Replica

log = logging.getLogger(__name__)


async def follow_releases(context: WorkerContext, format: Format, replicas: list[Replica]) -> None:
    journal = context.journal
    mirror = Mirror(
        Stream(journal.run.store, journal.run.stream(format)), island_folder(journal.incarnation) / "releases"
    )
    tried = None
    while True:
        newest = journal.state.releases.get(format)
        if newest is None or newest.key == tried:
            await asyncio.sleep(0.05)
            continue
        tried = newest.key
        try:
            copy = await asyncio.to_thread(mirror.build, newest.key)
        except Malformed as damage:
            log.warning("keeping the release in service: %s", damage)
            context.progress.update(problem=str(damage))
            report = Damaged(format=format, key=newest.key, cause=str(damage))
            await asyncio.to_thread(journal.append, lambda _: report)  # noqa: B023  (awaited before `report` changes)
            continue
        if mirror.current:
            for replica in replicas:  # one at a time, so that the others go on sampling
                await replica.swap_to(copy)
        else:
            await asyncio.gather(*(replica.swap_to(copy) for replica in replicas))
        await asyncio.to_thread(mirror.adopt, copy)
        log.info("serving release %d (%s), digest %s", copy.manifest.step, format, copy.digest)
        context.progress.update(ready=True, release=copy.manifest.step, digest=copy.digest, problem=None)
