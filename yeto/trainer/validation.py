"""The loss on the held-out rows. Every rank takes part."""

import dataclasses

from yeto.controller.sources import GroupSource
from yeto.exchange.journal.entries import Validated, ValidationPart
from yeto.exchange.journal.journal import FencedJournal
from yeto.exchange.validation.results import write_findings
from yeto.trainer.broadcasts import broadcast, scatter
from yeto.trainer.step import StepRunner


class LossValidator:
    """Only the first rank has a `source`."""

    def __init__(self, journal: FencedJournal, step_runner: StepRunner, source: GroupSource | None) -> None:
        self._journal = journal
        job = step_runner.job
        in_one_batch = job.model_copy(update={"trainer": job.trainer.model_copy(update={"mini_batches": 1})})
        self._step_runner = dataclasses.replace(step_runner, job=in_one_batch)
        held_out = journal.state.spec.held_out
        self._groups = source.held_out(held_out) if source and held_out else {}

    def validate(self, step: int) -> None:
        usable = {source: [group for group in groups if group.answers] for source, groups in self._groups.items()}
        sums = {source: {"dropped": float(len(self._groups[source]) - len(usable[source]))} for source in usable}
        for source in broadcast([source for source in usable if usable[source]]):
            groups = usable.get(source, [])
            plans = self._step_runner.plans(groups, [[0.0]] * len(groups)) if groups else []
            loss = self._step_runner.measure(scatter(plans))
            if groups and loss is not None:
                sums[source] |= {"rows": len(groups), "loss": loss * len(groups)}
        if self._step_runner.policy.ranks.is_first:
            spec = self._journal.state.spec
            part = ValidationPart(format=spec.judged_format, step=step, key="", part=0, parts=1)
            write_findings(self._journal.run, spec, part, step, sums)
            self._journal.append(lambda _: Validated(part=part))
