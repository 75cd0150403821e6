"""Tries a job's rewards and tools before any card is used."""

import re
from collections.abc import Mapping, Sequence

from yeto.config.job import Job
from yeto.errors import BadInput
from yeto.exchange.prompts import Row
from yeto.tasks.rewards import Rewards, reward_for
from yeto.tasks.tools import ToolRunner
from yeto.tasks.workers import CallFailed

_LACKS_SOMETHING = re.compile(r"(Key|Import|OS|FileNotFound|Permission|Connection\w*|URL)Error\b")


class FunctionFails(BadInput):
    """A reward or a tool raised, hung or died."""


class LacksSomething(FunctionFails):
    """A variable, a file or a service. Another machine may have it."""


class LacksModule(LacksSomething):
    """Another machine may have it."""


async def try_functions(
    job: Job, places: Mapping[str, str], rows: Sequence[Row], env: Mapping[str, str] | None = None
) -> None:
    """Each row's own truth is scored as if it were an answer."""
    rewards = Rewards(job, places, quiet=True, env=env)
    tool_runner = ToolRunner(job, places, quiet=True, env=env)
    try:
        for row in rows:
            what = f"The reward {reward_for(job, row.data_source)} fails on the first row of {row.data_source}"
            hint = "It is called by keyword, with data_source, solution_str, ground_truth and extra_info."
            scores = await rewards.score(row, str(row.ground_truth))
            metric = job.algorithm.filter_metric
            if metric and metric not in scores:
                raise BadInput(
                    f"The reward returns no {metric!r}, only {', '.join(scores)}. Correct algorithm.filter_metric."
                )
        for name in job.tools.functions:
            what = f"The tool {name} cannot be loaded"
            hint = "A tool is a function with a type for each parameter."
            await tool_runner.schema(name)
    except CallFailed as failure:
        refusal = LacksSomething if _LACKS_SOMETHING.match(failure.error) else FunctionFails
        raise (LacksModule if failure.lacks_module else refusal)(f"{what}: {failure}\n{hint}") from None
    finally:
        await rewards.pool.close()
        await tool_runner.pool.close()
