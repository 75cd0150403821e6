"""Checks tasks on a node: the solution must score 1, and doing nothing 0. A launch runs this module."""

import asyncio
import os
import sys

from pydantic import Field

from yeto.config.sections.sandbox import SandboxConfig
from yeto.exchange.records import Part, Record
from yeto.sandbox.sandboxes import NoSandbox, Sandboxes
from yeto.sandbox.spec import Done, SandboxFault
from yeto.tasks.harbor.task import NoReward, Task, last_words

_LONGEST_PROBLEM = 300


class Verdict(Record):
    problem: str | None = None
    needs_processes: bool = False
    is_lasting: bool = True
    """False if the task did not get as far as a score. A registry may be back by the next launch."""


class CheckRequest(Part):
    config: SandboxConfig | None = None
    tasks: list[Task]


class CheckReply(Part):
    verdicts: list[Verdict] = Field(default_factory=list)
    problem: str | None = None
    """The node's own."""


async def _score(task: Task, sandboxes: Sandboxes, *, solves: bool) -> tuple[float, Done]:
    """The score, and how the solution ended."""
    box = await task.start(sandboxes)
    try:
        solution = await task.solve(box) if solves else Done(0)
        return (await task.rewards(box))["score"], solution
    finally:
        await box.close()


async def _is_solved_alone(task: Task, sandboxes: Sandboxes) -> bool:
    try:
        score, _ = await _score(task, sandboxes, solves=True)
    except NoReward:
        return False
    return score == 1


async def _verdict(task: Task, sandboxes: Sandboxes) -> Verdict:
    # Without a solution, nothing shows that the tests can do without the agent's processes.
    needs_processes = not task.solution.files or not await _is_solved_alone(task, sandboxes)
    task = task.model_copy(update={"needs_processes": needs_processes})
    if needs_processes and task.solution.files:
        solved, solution = await _score(task, sandboxes, solves=True)
        if solved != 1:
            cause = f". solve.sh failed: {last_words(solution)}" if solution.exit_code else ""
            return Verdict(problem=f"its solution scores {solved:g}, and not 1{cause}")
    idle, _ = await _score(task, sandboxes, solves=False)
    if idle != 0:
        return Verdict(problem=f"doing nothing scores {idle:g}, and not 0")
    return Verdict(needs_processes=needs_processes)


async def check_task(task: Task, sandboxes: Sandboxes) -> Verdict:
    try:
        return await _verdict(task, sandboxes)
    except (NoReward, SandboxFault, OSError) as error:
        cause, _, details = str(error).partition(": ")
        problem = f"{cause}: {' '.join(details.split())[-_LONGEST_PROBLEM:]}" if details else cause
        return Verdict(problem=problem, is_lasting=False)


async def check_tasks(request: CheckRequest) -> CheckReply:
    sandboxes = Sandboxes(request.config)
    room = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    async def check(task: Task) -> Verdict:
        async with room:
            return await check_task(task, sandboxes)

    try:
        await sandboxes.runtime(for_images=True)
    except NoSandbox as error:
        return CheckReply(problem=str(error))
    return CheckReply(verdicts=await asyncio.gather(*map(check, request.tasks)))


if __name__ == "__main__":
    reply = asyncio.run(check_tasks(CheckRequest.model_validate_json(sys.stdin.read())))
    print("\n" + reply.model_dump_json())
