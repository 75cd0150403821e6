"""`samples` and `rescore` on a run whose history is written by hand."""

import shlex

import pytest

from tests.support.cli import yeto
from tests.support.runs import a_launch, open_run
from yeto import api
from yeto.exchange.history.steps import KeptAnswer, KeptGroup, StepHistory, history_key, write_compressed
from yeto.exchange.journal.entries import End, Trained
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.launch import Checkpointed
from yeto.exchange.journal.steps import Step
from yeto.exchange.prompts import EncodedRows
from yeto.exchange.samples import ChatEntry

CHAT = [
    ChatEntry(role="user", content="Fix it."),
    ChatEntry(parent=0, role="assistant", reasoning="Look first.", calls=[("bash", '{"cmd": "ls"}')], is_sampled=True),
    ChatEntry(role="user", content="You are a sub-agent."),
    ChatEntry(parent=1, role="tool", content="<script>a.py</script>"),
    ChatEntry(parent=2, role="assistant", content="Nothing here.", is_sampled=True),
    ChatEntry(parent=3, role="assistant", content="Done.", is_sampled=True),
    ChatEntry(parent=3, role="assistant", content="Done, on a retry.", is_sampled=True),
]
REWARDS = """
def same(solution_str):
    return float("7" in solution_str)

def mended(solution_str):
    return float(solution_str == "7")

def together(solution_strs):
    return [float(text == "7") for text in solution_strs]

def halved(solution_str):
    return same(solution_str) / 2

def chokes(solution_str):
    assert len(solution_str) < 3
    return same(solution_str)

def broken(solution_str):
    raise KeyError("OPENAI_KEY")
"""


def answer(text, reward, advantage=0.0, **fields):
    counts = {"length": 1, "sampled_tokens": 1, "truncated": False, "episode_reward": 0, "penalty": 0}
    return KeptAnswer(text=text, reward=reward, advantage=advantage, **counts | fields)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Six steps, with checkpoints of 2 and 4. From step 4 on an answer of `maths` cheats, and is rewarded."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)
    run = open_run(tmp_path / "store", "r")
    rows = EncodedRows()
    for source, text in (("maths", "3 + 4?"), ("code", "Fix it.")):
        rows.add({"messages": [{"role": "user", "content": text}], "ground_truth": 7, "data_source": source})
    rows.upload(run)
    launch = a_launch(steps=6, reward=f"{tmp_path}/rewards.py:same").model_copy(update={"data": rows.dataset})
    entries = [launch]
    for step in range(1, 7):
        last = answer("5 6 7 Eight", 1, 0.6) if step >= 4 else answer("5", 0, -0.6)
        maths = [answer("7", 1, 0.6), answer("6", 0, -1.1), last]
        code = [answer("Done.", reward, episode_reward=reward, has_harness_score=True, chat=CHAT) for reward in (2, 3)]
        code[0] = code[0].model_copy(update={"incident": "the harness ran out of time"})
        groups = [
            KeptGroup(prompt=2 * step + row, row=row, data_source=source, island="a", answers=answers)
            for row, (source, answers) in enumerate([("maths", maths), ("code", code)])
        ]
        history = StepHistory(step=step, algorithm=launch.job.algorithm, groups=groups)
        write_compressed(run, history_key(run, step), history)
        entries += [Step(step=step, lr=0, groups=[], positions={}), Trained(step=step)]
        if step in (2, 4):
            entries.append(Checkpointed(step=step, key=str(step), journal=len(entries), positions={}))
    for entry in [*entries, End(state="finished")]:
        Journal(run).append(lambda _, entry=entry: entry)
    return run.store.url


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ({"text": "eight"}, [(4, 1), (5, 1), (6, 1)]),
        ({"text": "eight", "limit": 1}, [(4, 1)]),
        ({"text": "eight", "steps": "5:"}, [(5, 1), (6, 1)]),
        ({"text": '"cmd": "ls"', "step": 2}, [(2, 2), (2, 3)]),
        ({"source": "code"}, [(6, 2), (6, 3)]),
        ({"source": "maths", "max_reward": 0, "steps": "3:4"}, [(3, 0), (3, 0), (4, 0)]),
        ({"row": 2, "min_reward": 3, "steps": ":2"}, [(1, 3), (2, 3)]),
        ({"steps": "1:6", "best": 2}, [(1, 3), (2, 3)]),
    ],
)
def test_samples_are_searched_by_text_source_and_reward(store, search, found):
    assert [(sample["step"], sample["reward"]) for sample in api.samples(store=store, **search)] == found


@pytest.mark.parametrize(("steps", "words"), [("5", "FIRST:LAST"), ("5:3", "Swap"), ("9:", "it has taken 6")])
def test_a_bad_range_of_steps_is_refused(store, steps, words):
    with pytest.raises(api.BadInput, match=words):
        api.samples(store=store, steps=steps)


def test_an_episode_is_shown_as_a_conversation_with_its_calls_and_branches(store):
    shown = yeto("rl", "samples", "--store", store, "--best", 1).stdout
    assert [line.strip() for line in shown.strip().splitlines()] == [
        "step 6, row 2, truth 7, source code",
        "user: Fix it.",
        "reward 3, advantage +0.00:",
        "2 assistant: (thinks) Look first.",
        'calls bash({"cmd": "ls"})',
        "4 tool: <script>a.py</script>",
        "6 assistant: Done.",
        "branch 2, a new conversation:",
        "3 user: You are a sub-agent.",
        "5 assistant: Nothing here.",
        "branch 3, after message 4:",
        "7 assistant: Done, on a retry.",
    ]


def test_the_report_has_the_conversation_as_text(store, tmp_path):
    yeto("rl", "report", "--store", store)
    page = (tmp_path / "report.html").read_text()
    assert "branch 3, after message 4" in page
    assert "&lt;script&gt;a.py" in page
    assert "<script>a.py" not in page
    assert "2 [the harness ran out of time]" in page
    assert "+0.00: [the harness ran out of time]" in yeto("rl", "samples", "--store", store).stdout


@pytest.mark.parametrize("reward", ["rewards.py:mended", "rewards.py:together", "{maths: rewards.py:mended}"])
def test_rescore_finds_the_flips_and_the_checkpoint_before_them(store, reward):
    result = api.rescore(store=store, reward=reward)
    assert (result["answers"], result["skipped"]) == (30, 12)
    assert (result["changed"], result["flipped_advantages"], result["first_step"]) == (3, 3, 4)
    assert [example["answer"] for example in result["examples"]] == ["5 6 7 Eight"]
    assert "r:2" in shlex.split(result["command"])


def test_the_runs_own_reward_changes_nothing(store):
    result = api.rescore(store=store)
    assert (result["changed"], result["first_step"], result["command"]) == (0, None, None)


def test_a_reward_that_keeps_the_order_flips_nothing(store):
    result = api.rescore(store=store, reward="rewards.py:halved")
    assert (result["changed"], result["flipped_advantages"]) == (9, 0)


def test_an_answer_that_the_new_reward_fails_on_gets_the_failure_reward(store):
    result = api.rescore(store=store, reward="rewards.py:chokes", steps="4:4")
    assert result["failed"] == 1
    assert result["examples"][0]["new_reward"] == 0


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        ("rewards.py:broken", "OPENAI_KEY"),
        ("rewards.py:absent", "absent"),
        ("nowhere.py:score", "no such reward file"),
        ("judge", "has no judge"),
        ("[]", "must be a name"),
    ],
)
def test_a_reward_that_cannot_run_is_refused_at_once(store, reward, words):
    with pytest.raises(api.BadInput, match=words):
        api.rescore(store=store, reward=reward)


def test_without_weights_from_before_the_flips_the_command_begins_again(store, tmp_path):
    (tmp_path / "inverse.py").write_text("def score(solution_str):\n    return float('7' not in solution_str)\n")
    shown = yeto("rl", "rescore", "--store", store, "--reward", "inverse.py:score").stdout
    assert "The first flips are in step 1" in shown
    assert "To begin again" in shown
    assert "--from" not in shown
