import asyncio
import json

import pytest
from yeto.tasks.reward_files import reward_files

from yeto.exchange.prompts import Row
from yeto.tasks.built_in import exact_number
from yeto.tasks.rewards import RewardFailed, RewardPool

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
    return {"nan": float("nan"), "none": None}.get(solution_str, earned)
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


def test_exact_number_on_every_gsm8k_solution(shared):
    for line in (shared / "data/gsm8k/test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        truth = solution.rpartition("#### ")[2].replace(",", "")
        assert (exact_number("", solution, truth), exact_number("", solution, int(truth) + 1)) == (1, 0)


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
def test_a_failure_has_a_reason_and_the_next_call_works(tmp_path, answer, reason):
    (tmp_path / "reward.py").write_text(REWARD)

    async def scenario():
        pool = RewardPool(f"{tmp_path}/reward.py:score", timeout=60)
        assert await pool.score(ROW, "fine") == 0.5
        pool.timeout = 0.2 if answer == "hang" else 60
        with pytest.raises(RewardFailed, match=reason):
            await pool.score(ROW, answer)
        pool.timeout = 60
        assert await pool.score(ROW, "fine") == 0.5
        await pool.close()

    asyncio.run(scenario())


def test_only_imported_neighbours_travel_with_a_reward(tmp_path):
    (tmp_path / "rules").mkdir()
    for name, text in {
        "reward.py": "import os, helper",
        "helper.py": "from rules.deep import x",
        "rules/deep.py": "x = 1",
        "private.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    assert set(reward_files(tmp_path / "reward.py")) == {"reward.py", "helper.py", "rules/deep.py"}
