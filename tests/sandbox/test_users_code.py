"""Rewards, tools and environments that ask for `sandbox`, and launches that need one."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
from statistics import mean

import psutil
import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.runs import a_job
from tests.support.scripted import in_turn, scripted
from tools.runs import ROOT, run_processes
from tools.servers import wait_until
from yeto.errors import BadInput
from yeto.exchange.prompts import Row
from yeto.tasks.environments import gym
from yeto.tasks.rewards.dispatch import Rewards
from yeto.tasks.smoke_test import LacksSomething, require_used_sandbox, try_functions
from yeto.tasks.workers.pool import sandbox_calls

CODE = """
def score(solution_str, sandbox):
    done = sandbox.run(["python3", "a.py"], files={"a.py": solution_str}, stdin="")
    return {"score": float(done.exit_code == 0 and not done.timed_out), "slow": done.timed_out}

def seldom(solution_str, sandbox):
    return 0

def bare(solution_str):
    return 0

def hang(solution_str, ground_truth, sandbox):
    return solution_str == str(ground_truth) or sandbox.run(["sleep", "97.25"], timeout_s=50).exit_code

async def bash(command: str, sandbox) -> str:
    '''Run a command.'''
    return (await sandbox.run_async(["bash", "-c", command])).stdout

class Notes:
    def __init__(self, row, sandbox):
        self.sandbox = sandbox

    def step(self, message):
        lines = int(self.sandbox.run(["sh", "-c", "echo >>notes; wc -l <notes"]).stdout)
        return {"messages": "More.", "reward": lines, "done": lines >= 2}
"""
ROW = Row(messages=[{"role": "user", "content": "Go."}], ground_truth="assert f() == 1", data_source="s")


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


async def test_a_reward_gets_a_fresh_box_under_the_jobs_limits_and_its_time_is_counted(code):
    rewards = Rewards(a_job(reward=f"{code}:score", sandbox={"timeout_s": 1}), {})
    sandbox_calls()
    try:
        scores = [await rewards.score(ROW, answer) for answer in ("open('x', 'x')", "open('x', 'x')", "while 1: 0")]
    finally:
        await rewards.close()
    assert scores == [{"score": 1, "slow": 0}, {"score": 1, "slow": 0}, {"score": 0, "slow": 1}]
    calls = sandbox_calls()
    assert (calls.calls, calls.failures) == (3, 0)
    assert calls.seconds > 1


async def test_a_tool_gets_a_box_for_a_call_and_an_environment_for_its_episode(smol, code):
    call = json.dumps({"name": "bash", "arguments": {"command": "echo $((6 * 7))", "sandbox": "mine"}})
    job = {"environment": f"{code}:Notes", "tools": {"functions": f"{code}:bash"}, "rollout": {"max_new_tokens": 400}}
    async with scripted(smol, in_turn(f"<tool_call>{call}</tool_call>", "One.", "Two."), **job) as engine:
        group = await engine.group(answers=2)
    assert [answer.turn_rewards for answer in group.answers] == [[1, 2], [1, 2]]
    assert "42" in group.answers[0].text
    assert "sandbox" not in engine.tokenizer.decode(group.prompt_tokens)


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": "python_tests"},
        {"reward": "CODE:seldom"},
        {"reward": "search_r1", "tools": {"functions": "CODE:bash"}},
        {"reward": None, "environment": "CODE:Notes"},
        {"reward": "search_r1", "sandbox": {"network": True}},
    ],
    ids=["python_tests", "reward", "tool", "environment", "section"],
)
def test_a_job_that_needs_a_sandbox_fails_its_trial_on_a_node_without_one(code, tmp_path, monkeypatch, settings):
    job = a_job(**json.loads(json.dumps(settings).replace("CODE", str(code))))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LacksSomething, match="Install bubblewrap"):
        asyncio.run(try_functions(job, {}, [ROW], is_node=True))


@pytest.mark.parametrize(
    ("settings", "is_used"),
    [
        ({"reward": "python_tests"}, True),
        ({"reward": "CODE:seldom"}, True),
        ({"reward": "search_r1", "tools": {"functions": "CODE:bash"}}, True),
        ({"reward": None, "environment": "CODE:Notes"}, True),
        ({"reward": None, "harness": "CODE:seldom"}, True),
        ({"reward": None, "harness": {"command": ["true"]}}, True),
        ({"reward": "search_r1"}, False),
        ({"reward": "CODE:bare", "harness": "CODE:bare"}, False),
    ],
)
async def test_a_sandbox_that_no_code_would_use_is_refused(code, settings, is_used):
    job = a_job(sandbox={}, **json.loads(json.dumps(settings).replace("CODE", str(code))))
    with contextlib.nullcontext() if is_used else pytest.raises(BadInput, match="sandbox: would not be used"):
        await require_used_sandbox(job, [ROW], None)


def test_a_reasoning_gym_scorer_that_evaluates_the_answer_does_so_in_a_sandbox(tmp_path):
    task = {"name": "reasoning_gym:countdown", "options": {"size": 1}}
    [row] = gym.rows(**task, system=None)
    attack = f"__import__('pathlib').Path({str(tmp_path / 'marker')!r}).touch()"
    assert gym.score(**task, row=row, text=f"<answer>{attack}</answer>")["score"] < 0.1
    assert not (tmp_path / "marker").exists()
    assert gym.score(**task, row=row, text=f"<answer>{row['answer']}</answer>")["score"] == 1
    gym._dataset(task["name"], json.dumps(task["options"])).score_answer(attack, {"metadata": {}})
    assert (tmp_path / "marker").exists()  # as the library does by itself


@pytest.mark.long
def test_no_box_outlives_a_run_whose_processes_are_all_killed(tmp_path, tiny, code, leaves_nothing):
    def sleepers():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "97.25"]]

    write_job(tmp_path, tiny("llama"), reward="mine.py:hang")
    launch = ["rl", "launch", "--node-inventory", write_local_inventory(tmp_path), "--run", "r", "--detach"]
    yeto(*launch)
    wait_until(sleepers, "a sandbox to start", seconds=120)
    processes = run_processes(str(tmp_path))
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    wait_until(lambda: not sleepers(), "the sandboxes to end", seconds=10)

    assert "Resuming the run r" in yeto(*launch).stderr  # although its heartbeats are still recent
    wait_until(sleepers, "a sandbox to start again", seconds=120)
    yeto("rl", "stop", "--now")


@pytest.mark.long
def test_looping_answers_die_out_in_the_example(tmp_path, leaves_nothing):
    shutil.copytree(ROOT / "examples/loops", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    subprocess.run([sys.executable, tmp_path / "prepare.py"], check=True)
    launch = ["rl", "launch", "--node-inventory", tmp_path / "local.yaml"]
    yeto(*launch, "--job", tmp_path / "careless.yaml", "--run", "careless")
    yeto(*launch, "--run", "r")
    before, after = (yeto_json("rl", "samples", "r", "--validation", "--step", step) for step in (0, 40))
    assert mean(answer["extras"]["timed_out"] for answer in before) > 0.3
    assert mean(answer["extras"]["timed_out"] for answer in after) < 0.1
    assert mean(answer["reward"] for answer in after) > mean(answer["reward"] for answer in before) + 0.25
