"""A pool's nodes, and what has been found on each so far."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from yeto.config.nodes import Inventory
from yeto.errors import YetoError, some
from yeto.exchange.nodes.facts import NodeFacts
from yeto.pool.preflight.node_checks import NodeReport
from yeto.pool.remote import Remote


class PoolState:
    def __init__(self, inventory: Inventory, remotes: dict[str, Remote]) -> None:
        self.inventory = inventory
        self.remotes = remotes
        self.reports = {node.name: NodeReport(node) for node in inventory.nodes}
        self.bandwidths: dict[str, float] = {}
        """Of each island's all-reduce, in GB/s."""
        self.megatron_comparisons: dict[str, dict[str, Any]] = {}
        """With transformers, by the model's type, if they have been made."""

    @property
    def passed(self) -> bool:
        return not any(report.problems for report in self.reports.values())

    def require_passed(self) -> None:
        by_problem: dict[str, list[str]] = {}
        for name, report in self.reports.items():
            for problem in report.problems:
                by_problem.setdefault(problem, []).append(name)
        if by_problem:
            lines = [f"{some(names)}: {problem}" for problem, names in by_problem.items()]
            if any(report.failed_checks for report in self.reports.values()):
                lines.append("To pass over a check, give its name in brackets to --skip-check or `skip_checks`.")
            raise YetoError(
                "\n".join([f"{self.inventory.path}: the preflight failed, and nothing was started.", *lines])
            )

    @property
    def facts(self) -> dict[str, NodeFacts]:
        return {
            name: replace(
                report.seen.facts(report.node.interface),
                trainer_packages=report.trainer_packages,
                granted_devices=report.granted_devices,
            )
            for name, report in self.reports.items()
            if report.info
        }

    async def on_each(
        self, work: Callable[[NodeReport, Remote], Awaitable[object]], names: Iterable[str] | None = None
    ) -> None:
        """A failure becomes one of that node's problems."""

        async def guarded(name: str) -> None:
            try:
                await work(self.reports[name], self.remotes[name])
            except YetoError as error:
                self.reports[name].problems.append(str(error))

        await asyncio.gather(*map(guarded, self.reports if names is None else names))
