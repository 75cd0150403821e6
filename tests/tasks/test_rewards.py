import contextlib
import json

import pytest

from tests.support.runs import a_job
from yeto.errors import YetoError
from yeto.exchange.prompts import Row
from yeto.tasks.rewards.built_in import boxed_math, exact_number, geometry3k, gsm8k, gsm8k_flexible
from yeto.tasks.rewards.dispatch import Rewards
from yeto.tasks.workers.function_files import function_files
from yeto.tasks.workers.process import CallFailed

ROW = Row(messages=[], ground_truth="4", data_source="mine", extra_info={"weight": 0.5})
REWARD = """
import os, time

async def score(data_source, solution_str, ground_truth, extra_info):
    if solution_str == "hang":
        time.sleep(60)
    if solution_str == "crash":
        os._exit(3)
    if solution_str == "raise":
        raise KeyError("oops")
    earned = extra_info["weight"] * (data_source + ground_truth == "mine4")
    return {"nan": float("nan"), "none": None, "dict": {"score": 2, "acc": True, "note": "x"}}.get(solution_str, earned)
"""


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or 8", 7, 0),
        ("$1,000.00", "1000", 1),
        ("1,2,3", 3, 1),
        ("10-3", "3", 1),
        ("it is -3", "3", 0),
        ("17", "7", 0),
        ("none", "7", 0),
        ("0.00001", 1e-5, 1),
        ("72", "48/2 = 24\n#### 72", 1),
    ],
)
def test_exact_number(answer, truth, score):
    assert exact_number("any", answer, truth) == score


@pytest.mark.parametrize("reward", [exact_number, gsm8k, gsm8k_flexible])
def test_every_gsm8k_solution_scores_and_none_with_another_number(shared, reward):
    solutions = [json.loads(line)["answer"] for line in (shared / "data/gsm8k/test.jsonl").read_text().splitlines()]
    assert len(solutions) == 1319
    for solution in solutions:
        working, _, number = solution.rpartition("#### ")
        truth = number.replace(",", "")
        assert [
            reward("", solution, truth),
            reward("", solution, solution),
            reward("", f"{working}#### {int(truth) + 1}", truth),
        ] == [1, 1, 0]


def test_strict_gsm8k_is_as_strict_as_verl():
    answers = ["#### 72", "#### 72.", "#### 72.0", "####72", "#### $72", "#### 72" + " " * 300]
    assert [gsm8k("", answer, "72") for answer in answers] == [1, 0, 0, 0, 0, 0]


def test_boxed_mathematics_and_geometry():
    pairs = [
        (r"\boxed{1} or \boxed{\frac{1}{2}}", "0.5"),
        (r"\boxed{\sqrt{8}}", r"2 \sqrt { 2 }"),
        (r"\boxed{3}", 4),
        ("4", 4),
        (r"\boxed{4", 4),
    ]
    assert [boxed_math("", *pair) for pair in pairs] == [1, 1, 0, 0, 0]
    answers = [r"<think>a</think>\boxed{4}", r"\boxed{4}", r"<think>a</think>\boxed{5}", r"<think>\boxed{5}"]
    assert [geometry3k("", answer, "4")["score"] for answer in answers] == [1, 0.9, 0.1, 0]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("hang", "took longer"),
        ("crash", "status 3"),
        ("raise", "reward.py:10: KeyError: 'oops'"),
        ("nan", "finite number"),
        ("none", "returned None"),
    ],
)
async def test_a_failure_has_a_reason_and_the_next_call_works(tmp_path, answer, reason):
    (tmp_path / "reward.py").write_text(REWARD)
    rewards = Rewards(a_job(reward={"mine": f"{tmp_path}/reward.py:score"}), {})
    assert await rewards.score(ROW, "fine") == {"score": 0.5}
    rewards.pool.timeout = 0.2 if answer == "hang" else 60
    with pytest.raises(CallFailed, match=reason):
        await rewards.score(ROW, answer)
    rewards.pool.timeout = 60
    assert await rewards.score(ROW, "dict") == {"score": 2, "acc": 1}
    await rewards.pool.close()


async def test_if_most_calls_fail_the_users_traceback_ends_the_run(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    rewards = Rewards(a_job(reward=f"{tmp_path}/reward.py:score"), {})
    with pytest.raises(YetoError, match=r'(?s)65 of its last 97 calls.*line 10, in score.*raise KeyError\("oops"\)'):
        for answer in ["raise", "raise", "fine"] * 50:
            with contextlib.suppress(CallFailed):
                await rewards.score(ROW, answer)
    await rewards.pool.close()


def test_only_imported_neighbours_travel_with_a_reward(tmp_path):
    (tmp_path / "rules").mkdir()
    for name, text in {
        "reward.py": "import os, helper",
        "helper.py": "from rules.deep import x",
        "rules/deep.py": "x = 1",
        "private.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    assert set(function_files(tmp_path / "reward.py")) == {"reward.py", "helper.py", "rules/deep.py"}
