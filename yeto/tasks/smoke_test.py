"""Tries a job's rewards, tools and environments before any card is used."""

import asyncio
import re
from collections.abc import Mapping, Sequence

from yeto.config.harbor import SHELL, harbor_names
from yeto.config.job import Job, library_of
from yeto.errors import BadInput
from yeto.exchange.prompts import Row
from yeto.sandbox.sandboxes import Sandboxes
from yeto.sandbox.spec import SandboxFault
from yeto.tasks.chat.messages import Message
from yeto.tasks.environments.observation import Observation
from yeto.tasks.environments.sessions import Environments
from yeto.tasks.harbor import shell
from yeto.tasks.harbor.task import task_in
from yeto.tasks.harness import trial
from yeto.tasks.rewards.arguments import truth_as_answer
from yeto.tasks.rewards.dispatch import Rewards, reward_pool
from yeto.tasks.rewards.judge_relay import JudgeNotServed
from yeto.tasks.rewards.selection import has_reward, reward_for, rewards_for
from yeto.tasks.tools import ToolRunner
from yeto.tasks.workers.extras import ON_TRIAL
from yeto.tasks.workers.process import CallFailed

_TRIES = 4
_ENVIRONMENT_HINT = "It is made with the row, and its `step` is tried on a turn whose `content` is the row's answer."
_LACKS_SOMETHING = re.compile(r"(Key|Import|OS|FileNotFound|Permission|Connection\w*|URL)Error\b|NoSandbox")


class FunctionFails(BadInput):
    """A reward or a tool raised, hung or died."""


class LacksSomething(FunctionFails):
    """A variable, a file or a service. Another machine may have it."""


class LacksModule(LacksSomething):
    """Another machine may have it."""


def refusal_for(failure: CallFailed, what: str, hint: str) -> FunctionFails:
    refusal = LacksSomething if _LACKS_SOMETHING.match(failure.error) else FunctionFails
    return (LacksModule if failure.lacks_module else refusal)(f"{what}: {failure}\n{hint}".strip())


async def _try_reward(rewards: Rewards, row: Row, answers: int, tries: int = _TRIES) -> dict[str, float]:
    """A judge that refuses some calls must not refuse the launch."""
    try:
        if await rewards.takes_groups(row):
            return (await rewards.score_group(row, [truth_as_answer(row)] * answers))[0]
        return await rewards.score(row, truth_as_answer(row))
    except CallFailed as failure:
        if tries == 1 or not failure.was_raised:
            raise
    await asyncio.sleep(0.1)
    return await _try_reward(rewards, row, answers, tries - 1)


def _trial_turn(row: Row) -> Message:
    """It has every key of a real turn. No tokenizer is at hand, so its counts are only plausible."""
    said: Message = {"role": "assistant", "content": truth_as_answer(row), "reasoning": None, "tool_calls": []}
    return said | {"prompt_tokens": 1, "new_tokens": 1, "is_cut": False}


async def _try_environment(environments: Environments, row: Row, tries: int = _TRIES) -> Observation:
    """Returns how it begins."""
    try:
        async with environments.open(row) as session:
            first = await session.reset()
            if not first.messages and not row.messages:
                raise CallFailed("the row has no prompt, and `reset` gives no messages")
            last = first if first.done else await session.step(_trial_turn(row))
            if not last.done:
                await session.finish()  # a library scores only now
            return first
    except CallFailed as failure:
        if tries == 1 or not failure.was_raised:
            raise
    await asyncio.sleep(0.1)
    return await _try_environment(environments, row, tries - 1)


async def _try_harness(job: Job, places: Mapping[str, str], row: Row, env: Mapping[str, str]) -> Observation:
    assert job.harness
    what = f"The harness {job.harness.name} fails on the first row of {row.data_source}"
    try:
        return await trial.try_harness(job, places, row, env)
    except SandboxFault as fault:
        raise LacksSomething(f"{what}: {fault}") from None
    except CallFailed as failure:
        refusal = refusal_for(failure, what, trial.hint_for(job.harness, failure))
        if job.harness.command and not isinstance(refusal, LacksSomething):  # only the nodes may have all it needs
            refusal = LacksSomething(str(refusal))
        raise refusal from None


async def _try_sandbox(job: Job, *, is_node: bool) -> None:
    """A function that asks for `sandbox` has it tried in its own trial."""
    sandboxes = Sandboxes(job.sandbox)
    try:
        if harbor_names(job) and is_node:
            await sandboxes.runtime(for_images=True)
        elif job.sandbox and not harbor_names(job):
            async with sandboxes.open():
                pass
    except SandboxFault as fault:
        raise LacksSomething(str(fault)) from None


async def require_used_sandbox(job: Job, rows: Sequence[Row], env: Mapping[str, str] | None) -> None:
    """Whoever writes `sandbox` believes that the model's code runs in one. The functions have passed their trial."""
    if not job.sandbox or harbor_names(job) or (job.harness and job.harness.command):
        return
    names = {*job.tools.functions, *job.environments}
    names.update(reward for row in rows for reward in rewards_for(job, row.data_source))
    if job.harness and job.harness.function:
        names.add(job.harness.function)
    if "python_tests" in names or "reasoning_gym" in map(library_of, names):
        return
    pool = reward_pool(job, quiet=True, env=env, enters_folder=bool(job.files))
    try:
        for name in sorted(names):
            if ":" in name and not library_of(name) and "sandbox" in await pool.call("parameters", name, {}):
                return
    except CallFailed as failure:
        raise refusal_for(failure, f"{name} cannot be loaded", "") from None
    finally:
        await pool.close()
    raise BadInput(
        "sandbox: would not be used, as no reward, tool, environment or harness function has a parameter `sandbox`. "
        "Their code runs as your login. Add that parameter and run commands through it, or give --set sandbox=null."
    )


async def try_functions(
    job: Job,
    places: Mapping[str, str],
    rows: Sequence[Row],
    env: Mapping[str, str] | None = None,
    *,
    is_node: bool = False,
) -> dict[str, Observation]:
    """Each row's own truth is scored as if it were an answer. Returns how each source's environment begins.

    With `is_node`, this is a sampler's node in the preflight. Harbor tasks have been checked by then.
    """
    if is_node or not env:  # a node's `env` may hold the runtime's PATH
        await _try_sandbox(job, is_node=is_node)
    env = {**(env or {}), **ON_TRIAL}
    environments = Environments(job, places, quiet=True, env=env)
    beginnings = {}
    rewards = Rewards(job, places, quiet=True, env=env)
    tool_runner = ToolRunner(job, places, quiet=True, env=env)
    try:
        for row in rows:
            environment = job.environment_for(row.data_source)
            if job.harness and (is_node or not task_in(row.ground_truth)):
                beginnings[row.data_source] = await _try_harness(job, places, row, env)
            elif environment == SHELL:
                beginnings[row.data_source] = shell.BEGINNING
            elif environment:
                what = f"The environment {environment} fails on the first row of {row.data_source}"
                hint = "" if library_of(environment) else _ENVIRONMENT_HINT
                beginnings[row.data_source] = await _try_environment(environments, row)
            if not has_reward(job, row.data_source):
                continue
            what = f"The reward {reward_for(job, row.data_source)} fails on the first row of {row.data_source}"
            hint = "Its arguments go by name, such as data_source, solution_str, ground_truth and extra_info."
            try:
                scores = await _try_reward(rewards, row, job.rollout.answers_per_prompt)
            except JudgeNotServed:  # it runs up to its first question, and the judge starts only with the run
                continue
            metric = job.algorithm.filter_metric
            if metric and metric not in scores and not job.plays(row.data_source):
                raise BadInput(
                    f"The reward returns no {metric!r}, only {', '.join(scores)}. Correct algorithm.filter_metric."
                )
        for name in job.tools.functions:
            what = f"The tool {name} cannot be loaded"
            hint = "A tool is a function with a type for each parameter."
            await tool_runner.schema(name)
    except CallFailed as failure:
        raise refusal_for(failure, what, hint) from None
    finally:
        await environments.close()
        await rewards.close()
        await tool_runner.pool.close()
    return beginnings
