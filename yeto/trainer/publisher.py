"""Publishes in the background, one release at a time, while the next step runs."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch.distributed as dist

from yeto.config.job import Format
from yeto.exchange.assignment import WorkerContext
from yeto.exchange.entries import Released, Trained
from yeto.exchange.metrics import Metrics, write_metrics
from yeto.exchange.releases.cutting import Cut
from yeto.exchange.releases.manifest import Stream, release_name
from yeto.exchange.releases.publishing import ManifestWriter, collect, hand_in, upload_share
from yeto.exchange.releases.retention import prune
from yeto.quant.layout import Layout
from yeto.trainer.policy import Policy
from yeto.trainer.snapshot import Snapshot, Snapshotter

log = logging.getLogger(__name__)


class _StreamPublisher:
    def __init__(self, context: WorkerContext, format: Format, layout: Layout, policy: Policy) -> None:
        self.context, self.journal, self.format = context, context.journal, format
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.stream = Stream(self.journal.run.store, self.journal.run.stream(format))
        self.snapshotter = Snapshotter(policy, Cut(layout))
        self.manifests = ManifestWriter(self.stream, self.snapshotter.cut) if self.rank == 0 else None
        self.parent: Snapshot | None = None

    def publish(self, step: int, attempt: int, snapshot: Snapshot, full: bool) -> tuple[int, int]:
        """On the first rank, the bytes published and the codes changed."""
        name, parent, job = release_name(step, attempt), self.parent, self.journal.state.spec.job
        full = full or parent is None or step % job.release.full_every == 0
        blocks = ((number, new, parent[number] if parent else None) for number, new in sorted(snapshot.items()))
        share = upload_share(
            self.stream, name, self.snapshotter.cut, self.rank, blocks, delta=parent is not None, full=full
        )
        self.parent = snapshot
        if self.manifests is None:
            hand_in(self.stream, name, self.rank, share)
            return 0, 0
        shares = [share, *collect(self.stream, name, range(1, self.ranks), self.journal.refresh)]
        previous = self.journal.refresh().releases.get(self.format)
        fields = {"format": self.format, "step": step, "derived_from": step, "final": step == job.steps}
        manifest, size = self.manifests.write(name, shares, previous=previous and previous.key, **fields)
        self.journal.append(lambda _: Released(format=self.format, step=step, key=name))
        self.stream.announce(name, step)
        log.info("published release %d (%s), %d bytes, digest %s", step, self.format, size, manifest.digest)
        if self.format == self.journal.state.spec.formats[0]:
            self.context.progress.update(ready=True, release=step, digest=manifest.digest)
        if full:
            prune(self.stream, name)
        return size, sum(share.changed_codes for share in shares)


class Publisher:
    def __init__(self, context: WorkerContext, layouts: dict[Format, Layout], policy: Policy) -> None:
        self.journal, self.policy = context.journal, policy
        self.streams = [_StreamPublisher(context, format, layout, policy) for format, layout in layouts.items()]
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        """Raises what the last release failed with."""
        if self._running and self._running.done():
            self.wait()
        return self._running is None

    def wait(self) -> None:
        if self._running:
            self._running.result()
        self._running = None

    def refresh_and_publish(
        self, step: int, attempt: int, metrics: Callable[[], Metrics] | None = None, *, full: bool = False
    ) -> None:
        """Bring the model up to date with the masters, and release the same values. `metrics` completes the step."""
        self.wait()
        snapshots = [dict(stream.snapshotter.constant) for stream in self.streams]
        for shard in self.policy.shards:
            rounded = self.policy.refresh(shard)
            for stream, snapshot in zip(self.streams, snapshots, strict=True):
                snapshot |= stream.snapshotter.take(shard, rounded)
        self._running = self._thread.submit(
            self._publish, step, attempt, snapshots, metrics() if metrics else None, full
        )

    def _publish(self, step: int, attempt: int, snapshots: list[Snapshot], metrics: Metrics | None, full: bool) -> None:
        started = time.monotonic()
        results = [
            stream.publish(step, attempt, snapshot, full)
            for stream, snapshot in zip(self.streams, snapshots, strict=True)
        ]
        if metrics is not None and self.streams[0].rank == 0:
            sizes, changed = zip(*results, strict=True)
            published = {
                "release/bytes": sum(sizes),
                "release/changed_codes": changed[0],
                "timing_s/publish": time.monotonic() - started,
            }
            write_metrics(self.journal.run, step, metrics | published)
            self.journal.append(lambda _: Trained(step=step))
