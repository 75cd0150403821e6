"""Harnesses, as real processes that play through the gateway."""

import asyncio

import psutil
import pytest

from tests.support.runs import a_job
from tests.support.scripted import scripted
from yeto.errors import BadInput, YetoError
from yeto.exchange.prompts import Row
from yeto.serving.client import EngineError
from yeto.tasks.harness.outcome import command_ending
from yeto.tasks.smoke_test import try_functions

AGENT = """
import json, os, pathlib, subprocess, sys, time, urllib.request

KEY = None

def ask(base_url, messages):
    request = urllib.request.Request(f"{base_url}/chat/completions", json.dumps({"messages": messages}).encode())
    request.add_header("Authorization", f"Bearer {KEY}")
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

def run(row, base_url, api_key):
    global KEY  # as the libraries that keep one default client do
    KEY = api_key
    exec(row.get("before", ""))
    messages = row["prompt"]
    for _ in range(row.get("turns", 2)):
        messages += [ask(base_url, messages), {"role": "user", "content": "Sure?"}]
    return eval(row.get("then", "{'score': 0.5, 'messages': len(messages)}"))

def runs_code(row, base_url, api_key, sandbox):
    run(row, base_url, api_key)
    return float(sandbox.run(["echo", "3"]).stdout)

if __name__ == "__main__":
    row = json.load(open(os.environ["YETO_ROW"]))
    row["prompt"] = [{"role": "user", "content": sys.stdin.read()}]
    result = run(row, os.environ["OPENAI_BASE_URL"], os.environ["ANTHROPIC_API_KEY"])
    if result is not None:
        pathlib.Path(os.environ["YETO_RESULT"]).write_text(json.dumps(result))
"""


def guesses(prompt):
    return "It is 7" if "Sure?" in prompt else "It is 3"


@pytest.fixture(params=["function", "command", "sandbox"])
def kind(request):
    return request.param


@pytest.fixture
def job_with(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)

    def settings(kind="function", **harness):
        if kind == "function":
            return {"harness": {"function": f"{tmp_path}/agent.py:run", **harness}}
        harness = {"command": ["python3", "agent.py"], "folder": str(tmp_path), **harness}
        return {"harness": harness, "sandbox": {} if kind == "sandbox" else None}

    return settings


async def answer_to(engine, **columns):
    group = await engine.group({"extra_info": columns})
    assert group.dropped is None
    return group.answers[0]


async def test_a_harness_scores_its_episode_or_leaves_the_last_turn_to_the_reward(smol, job_with, kind):
    async with scripted(smol, guesses, reward="exact_number", **job_with(kind)) as engine:
        group = await engine.group(answers=3)
        unscored = await answer_to(engine, then="None")
        calls = engine.node.harness.meter.take()
    for answer in group.answers:
        assert engine.texts(group, answer)[1] == "It is 3<|im_end|>It is 7<|im_end|>"
        assert (answer.reward, answer.extras, answer.later_sequences) == (0.5, {"messages": 5}, [])
    assert (unscored.reward, unscored.text, unscored.has_harness_score) == (1, "It is 7", False)
    assert (calls.calls, calls.failures) == (4, 0)


async def test_an_agent_that_crashes_or_runs_out_of_anything_is_scored(smol, job_with, kind):
    limits = {"max_new_tokens": 60, "failure_reward": -1}
    async with scripted(smol, guesses, rollout=limits, **job_with(kind, timeout_s=4)) as engine:
        cases = [
            {"then": "1 / 0"},
            {"then": "os._exit(3)"},
            {"then": "'good'"},
            {"then": "time.sleep(99)"},
            {"turns": 99},
        ]
        answers = await asyncio.gather(*(answer_to(engine, **columns) for columns in cases))
        calls = engine.node.harness.meter.take()
    assert [answer.reward for answer in answers] == [-1] * 5
    assert (calls.calls, calls.failures) == (5, 5)
    causes = ["ZeroDivisionError", "status 3", "good", "ran out of time", "ran out of context"]
    assert [cause for cause, answer in zip(causes, answers, strict=True) if cause not in answer.failure] == []
    assert [answer.truncated for answer in answers] == [False, False, False, False, True]


async def test_the_jobs_reward_scores_an_agent_at_its_limits_and_waiting_for_the_model_is_free(smol, job_with):
    async def slowly(prompt):
        await asyncio.sleep(1.5)
        return guesses(prompt)

    async with scripted(smol, slowly, reward="exact_number", **job_with(timeout_s=2, max_turns=2)) as engine:
        cases = [{}, {"then": "time.sleep(99)"}, {"turns": 99}]
        answers = await asyncio.gather(*(answer_to(engine, **columns) for columns in cases))
    assert [(answer.reward, answer.truncated) for answer in answers] == [(0.5, False), (1, False), (1, True)]
    assert [answer.incident for answer in answers] == [None, "the harness ran out of time", None]
    assert [len(answer.turns) for answer in answers] == [2, 2, 2]


async def test_a_command_that_crashes_after_its_score_keeps_it_and_is_marked(smol, job_with):
    then = "[__import__('atexit').register(os.kill, os.getpid(), 11), 0.25][1]"
    async with scripted(smol, guesses, **job_with("sandbox")) as engine:
        answer = await answer_to(engine, then=then)
    assert (answer.reward, answer.failure) == (0.25, None)
    assert answer.incident == "the harness failed: it ended with status 139 (Segmentation fault)."


async def test_a_request_that_never_ends_does_not_stop_the_agents_time(smol, job_with):
    head = "f'POST /v1/messages HTTP/1.1\\r\\nHost: a\\r\\nx-api-key: {KEY}\\r\\nContent-Length: 9\\r\\n\\r\\n'"
    address = "('127.0.0.1', urllib.parse.urlparse(base_url).port)"
    then = f"[link := __import__('socket').create_connection({address}), link.send({head}.encode()), time.sleep(99)]"
    async with scripted(smol, guesses, **job_with(timeout_s=2)) as engine:
        assert "ran out of time" in (await answer_to(engine, then=then)).failure


async def test_only_a_fault_that_is_not_the_answers_drops_its_group(smol, job_with):
    def script(prompt):
        if "Sure?" in prompt:
            raise EngineError("it died")
        return "It is 3"

    async with scripted(smol, script, **job_with()) as engine:
        unserved = await engine.group()
        never_began = await engine.group({"extra_info": {"before": "1 / 0"}})
    assert (unserved.drop_kind, unserved.answers) == ("engine", [])
    assert (never_began.drop_kind, never_began.answers) == ("harness", [])
    assert "agent.py:14: ZeroDivisionError" in never_began.dropped


async def test_a_harness_that_never_scores_stops_the_run(smol, job_with):
    async with scripted(smol, guesses, steps=1, rollout={"prompts_per_step": 1}, **job_with()) as engine:
        with pytest.raises(YetoError, match="gave no score, and the job has no `reward`"):
            await engine.group({"extra_info": {"then": "None", "turns": 1}}, answers=20)


async def test_a_sandboxed_command_has_neither_the_truth_nor_the_nodes_variables(smol, job_with, monkeypatch):
    monkeypatch.setenv("NODE_SETTING", "1")
    then = "{'score': 0, **dict.fromkeys([*row, *row['extra_info'], *os.environ.keys() & {'NODE_SETTING'}], 1)}"
    async with scripted(smol, guesses, **job_with("sandbox")) as engine:
        answer = await answer_to(engine, then=then, level="hard", copy=7, Solution="3 + 4", unit_tests=["assert f()"])
    assert set(answer.extras) == {"then", "level", "prompt", "data_source", "extra_info"}


async def test_a_function_may_ask_for_a_sandbox(smol, job_with, tmp_path):
    async with scripted(smol, guesses, **job_with(function=f"{tmp_path}/agent.py:runs_code")) as engine:
        assert (await answer_to(engine)).reward == 3


@pytest.mark.parametrize("kind", ["function", "command"])
async def test_what_an_episode_leaves_running_is_ended(smol, job_with, kind):
    then = "subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    async with scripted(smol, guesses, **job_with(kind)) as engine:
        pid = int((await answer_to(engine, then=then)).reward)
        while psutil.pid_exists(pid):  # the host itself is still there
            await asyncio.sleep(0.05)


async def test_a_launch_runs_the_harness_up_to_its_first_request(job_with, kind):
    def trial(**columns):
        row = Row(messages=[{"role": "user", "content": "Go."}], ground_truth=7, data_source="s", extra_info=columns)
        return try_functions(a_job(reward=None, **job_with(kind)), {}, [row])

    assert (await trial())["s"].messages == [{"role": "user", "content": "Go."}]
    with pytest.raises(BadInput, match=r"(?s)The harness .*agent\.py.*ZeroDivisionError"):
        await trial(before="1 / 0")
    with pytest.raises(BadInput, match="without asking the gateway for a turn"):
        await trial(turns=0)


@pytest.mark.parametrize(
    ("line_end", "mode", "folder", "cause"),
    [
        ("\r\n", 0o755, ".", "agent.sh has Windows line ends"),
        ("\n", 0o644, ".", "agent.sh is not executable"),
        ("\n", 0o755, "absent", "no folder .*absent. Correct harness.folder"),
    ],
)
async def test_a_launch_says_why_a_script_cannot_start(tmp_path, line_end, mode, folder, cause):
    (tmp_path / "agent.sh").write_text("#!/bin/sh\ntrue\n", newline=line_end)
    (tmp_path / "agent.sh").chmod(mode)
    job = a_job(reward=None, harness={"command": ["./agent.sh"], "folder": str(tmp_path / folder)})
    with pytest.raises(BadInput, match=cause):
        await try_functions(job, {}, [Row(messages=[], ground_truth=7, data_source="s")])


@pytest.mark.parametrize(
    ("written", "score"), [(b".5\n", 0.5), (b"-.5", -0.5), (b"1.", 1), (b'{"score": 2}', 2), (b"nan", None)]
)
def test_a_commands_result_is_any_finite_number(written, score):
    ending = command_ending(0, "", written)
    assert (ending.scores or {}).get("score") == score
    assert bool(ending.failure) == (score is None)


@pytest.mark.long
async def test_a_node_holds_a_thousand_open_episodes(smol, job_with):
    all_have_asked = asyncio.Event()
    prompts = []

    async def script(prompt):
        prompts.append(prompt)
        if len(prompts) == 1000:
            all_have_asked.set()
        await all_have_asked.wait()
        return guesses(prompt)

    async with scripted(smol, script, **job_with()) as engine:
        groups = await asyncio.gather(*(engine.group(answers=8, number=number) for number in range(125)))
    assert [len(answer.turns) for group in groups for answer in group.answers] == [2] * 1000
