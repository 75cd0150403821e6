"""The training loop. The first rank decides what happens next, and every rank does it."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from yeto.config.job import Format
from yeto.errors import YetoError
from yeto.exchange.assignment import WorkerContext
from yeto.exchange.entries import End, Step
from yeto.exchange.metrics import Metrics
from yeto.exchange.records import require
from yeto.exchange.samples import Group
from yeto.modeling.devices import join_island
from yeto.quant.convert import release_layouts
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.feeder import Feeder
from yeto.trainer.policy import Policy
from yeto.trainer.publisher import Publisher
from yeto.trainer.step import accumulate_gradient, describe

log = logging.getLogger(__name__)
MAX_SKIPPED_STEPS = 5
MAX_REPAIRS = 5
_IDLE_ORDER_S = 5


@dataclass(frozen=True)
class Order:
    """A step to take, a release to make, both, or neither, which only keeps the collective from timing out."""

    step: Step | None = None
    groups: tuple[Group, ...] = ()
    release: tuple[int, int] | None = None
    """The step to release, and the attempt."""
    completes_step: bool = False
    full: bool = False


class Trainer:
    def __init__(self, context: WorkerContext) -> None:
        self.context, self.journal = context, context.journal
        spec = self.journal.state.spec
        self.job, self.cards = spec.job, sum(sum(island.cards.values()) for island in spec.islands)
        device = join_island(spec.island(context.plan.island).family)
        self.leads = dist.get_rank() == 0
        folders = {name: Path(folder) for name, folder in context.assignment.folders.items()}
        source = Source.open(folders["model"], folders.get("awq"))
        layouts: dict[Format, Layout] = release_layouts(source, spec.formats, folders.get("template"))
        grid = layouts[spec.formats[0]] if self.job.trainer.match_grid else None
        self.policy = Policy(source, grid, self.job.optimizer, device)
        self.publisher = Publisher(context, layouts, self.policy)
        self.skipped = 0
        self.last_step_ended = time.monotonic()

    def run(self) -> None:
        self._refresh()
        orders = self._orders() if self.leads else None
        while order := _broadcast(next(orders, None) if orders else None):
            started = time.monotonic()
            metrics = self._train(order.step, list(order.groups)) if order.step else {}
            if order.release:
                finish = _Stopwatch(self, metrics, started) if order.completes_step else None
                self.publisher.refresh_and_publish(*order.release, finish, full=order.full)
            elif order.step:
                self._refresh()
        self.publisher.wait()
        dist.all_reduce(torch.zeros(1))  # no rank leaves while another still publishes
        if self.leads:
            self.journal.append(lambda _: End(state="finished"))

    def _refresh(self) -> None:
        for shard in self.policy.shards:
            self.policy.refresh(shard)

    def _train(self, step: Step, groups: list[Group]) -> Metrics:
        started = time.monotonic()
        metrics = describe(groups, step.step) | accumulate_gradient(self.policy, groups, self.job)
        norm = self.policy.step(step.lr)
        self.skipped = 0 if math.isfinite(norm) else self.skipped + 1
        if self.skipped >= MAX_SKIPPED_STEPS:
            raise YetoError(f"The gradient was not finite in {self.skipped} steps in a row. Lower optimizer.lr.")
        if self.leads:
            log.info("step %d: reward %.3f, gradient norm %.3g", step.step, metrics["reward/mean"], norm)
        update = {
            "actor/grad_norm": None if self.skipped else norm,
            "actor/skipped": min(self.skipped, 1),
            "actor/lr": step.lr,
        }
        return metrics | update | {"timing_s/update_actor": time.monotonic() - started}

    def _orders(self) -> Iterator[Order]:
        journal, progress = self.journal, self.context.progress
        entered, trained = journal.state.entered_steps, journal.state.trained_steps
        # The replay: steps that an earlier incarnation entered, from the stored samples.
        for step in [record.entry for record in journal.records() if isinstance(record.entry, Step)] if entered else ():
            progress.update(waiting_for=f"its replay, now at step {step.step} of {entered}")
            groups = tuple(
                require(Group, journal.run.store, journal.run.sample_key(at.shard, at.position)) for at in step.groups
            )
            unfinished = step.step > trained
            yield Order(step, groups, (step.step, journal.incarnation) if unfinished else None, unfinished)
        if entered == trained:
            yield Order(release=(entered, journal.incarnation))
        feeder, repairs = Feeder(journal, self.policy.model.get_input_embeddings().num_embeddings), 0
        idle_since = self.last_step_ended = time.monotonic()
        while journal.state.entered_steps < self.job.steps:
            if self.publisher.is_idle and journal.state.needs_full_release:
                if (repairs := repairs + 1) > MAX_REPAIRS:
                    cause = next(iter(journal.state.damaged.values())).cause
                    raise YetoError(f"A sampler could not build {MAX_REPAIRS} full releases in a row: {cause}")
                yield Order(release=(journal.state.entered_steps, journal.state.entries), full=True)
            elif found := feeder.next_step():
                progress.update(waiting_for=None)
                repairs = 0
                yield Order(found[0], tuple(found[1]), (found[0].step, journal.state.entries), True)
            elif time.monotonic() - idle_since > _IDLE_ORDER_S:
                yield Order()
            else:
                progress.update(waiting_for="samples")
                time.sleep(0.02)
                continue
            idle_since = time.monotonic()


@dataclass(frozen=True)
class _Stopwatch:
    """Completes a step's metrics at the moment when its snapshot has been taken."""

    trainer: Trainer
    metrics: Metrics
    started: float

    def __call__(self) -> Metrics:
        before, self.trainer.last_step_ended = self.trainer.last_step_ended, time.monotonic()
        seconds = self.trainer.last_step_ended - before
        throughput = (self.metrics["perf/total_num_tokens"] or 0) / (seconds * self.trainer.cards)
        return self.metrics | {
            "timing_s/step": seconds,
            "timing_s/gen": self.started - before,
            "perf/throughput": throughput,
        }


def _broadcast(order: Order | None) -> Order | None:
    box: list[Any] = [order]
    dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
    received: Order | None = box[0]
    return received
