"""Users' code in its worker processes: each reply belongs to its request, and each folder has its own modules."""

import asyncio
import sys

import pytest

from tests.support.runs import a_job
from yeto.exchange.prompts import Row
from yeto.tasks.chat.tool_parsers.forms import Call
from yeto.tasks.rewards.dispatch import Rewards
from yeto.tasks.tools import ToolRunner
from yeto.tasks.workers.pool import WorkerPool
from yeto.tasks.workers.process import CallFailed
from yeto.user_code import load_object

FORKING = """
import os, sys

def fork(how):
    child = os.fork()
    if child == 0:
        if how == "raise":
            1 / 0
        if how == "exit":
            sys.exit(5)
        return None
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def score(solution_str, **_):
    how, number = solution_str.split()
    return {"score": int(number), "child_status": fork(how)}

def tool(how: str, number: int):
    fork(how)
    return number

def scribble(solution_str, **_):
    if solution_str != "fine":
        for descriptor in range(3, 10):
            try:
                os.write(descriptor, solution_str.encode() + b"\\n")
            except OSError:
                pass
    return len(solution_str)
"""
CHILD_STATUS = {"raise": 1, "exit": 5, "return": 0}


def row_of(source):
    return Row(messages=[], ground_truth="", data_source=source)


async def test_a_function_that_forks_never_shifts_later_replies(tmp_path):
    (tmp_path / "forking.py").write_text(FORKING)
    job = a_job(
        reward=f"{tmp_path}/forking.py:score",
        tools={"functions": f"{tmp_path}/forking.py:tool"},
        rollout={"reward_workers": 1},
    )
    rewards = Rewards(job, {})
    tools = ToolRunner(job, {})
    for number, how in enumerate([*CHILD_STATUS] * 3):
        assert await rewards.score(row_of("any"), f"{how} {number}") == {
            "score": number,
            "child_status": CHILD_STATUS[how],
        }
        assert await tools.run([Call("tool", {"how": how, "number": number})]) == [str(number)]
    await rewards.pool.close()
    await tools.pool.close()


@pytest.mark.parametrize("stray", ['{"number": 77, "result": {"score": 1}}', '{"result": 1}', "[1]", "noise"])
async def test_a_stray_line_on_the_pipe_costs_that_call_alone(tmp_path, stray):
    (tmp_path / "forking.py").write_text(FORKING)
    pool = WorkerPool(30, "limit")
    with pytest.raises(CallFailed, match="other than the reply to this call"):
        await pool.call("score", f"{tmp_path}/forking.py:scribble", {"solution_str": stray})
    assert await pool.call("score", f"{tmp_path}/forking.py:scribble", {"solution_str": "fine"}) == {"score": 4}
    await pool.close()


async def test_two_folders_each_get_their_own_utils(tmp_path):
    for value in (1, 2):
        folder = tmp_path / str(value)
        folder.mkdir()
        (folder / "utils.py").write_text(f"VALUE = {value}")
        (folder / "reward.py").write_text("def score(**_):\n    import utils\n    return utils.VALUE")
    by_source = {name: f"{tmp_path}/{name}/reward.py:score" for name in "12"}
    rewards = Rewards(a_job(reward=by_source, rollout={"reward_workers": 1}), {})
    scores = await asyncio.gather(*(rewards.score(row_of(source), "") for source in "1212"))
    assert [score["score"] for score in scores] == [1, 2, 1, 2]
    await rewards.pool.close()


def test_the_loader_takes_a_built_in_a_file_and_a_module(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "mine.py").write_text("def twice(value):\n    return 2 * value")
    assert load_object("Length", {"length": len})("abc") == 3
    assert load_object(f"{tmp_path}/mine.py:twice", {})(4) == 8
    assert load_object("os.path:basename", {})("a/b") == "b"
    with pytest.raises(LookupError, match=r"mine\.py has no function 'twise'\. Did you mean 'twice'"):
        load_object(f"{tmp_path}/mine.py:twise", {})


async def test_a_reward_that_takes_too_much_memory_fails_alone(tmp_path):
    (tmp_path / "greedy.py").write_text("def score(solution_str, **_):\n    return len(bytearray(int(solution_str)))\n")
    rewards = Rewards(a_job(reward=f"{tmp_path}/greedy.py:score", rollout={"reward_memory_gib": 0.5}), {})
    row = Row(messages=[], ground_truth=1, data_source="s")
    try:
        with pytest.raises(CallFailed, match=r"more than rollout\.reward_memory_gib, 0\.5"):
            await rewards.score(row, str(1 << 30))
        assert (await rewards.score(row, "7"))["score"] == 7
    finally:
        await rewards.pool.close()
