"""A game, from its launch to the weights that a user takes away."""

import json
import statistics

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.runs import open_run
from yeto import api

pytestmark = pytest.mark.usefixtures("leaves_nothing")
GAME = """
import pathlib

class Digits:
    def __init__(self, row, log):
        self.turns = int(row["turns"])
        self.wanted = open("../words/wanted.txt").read()
        self.log = pathlib.Path(log)
        self.note("+")

    def note(self, mark):
        with self.log.open("a") as log:
            log.write(mark)

    def reset(self):
        return "1 + 1?"

    def step(self, message):
        self.turns -= 1
        reward = sum(character in self.wanted for character in message["content"]) / 10
        return {"history": [{"role": "user", "content": "2 + 2?"}], "reward": reward, "done": not self.turns}

    def close(self):
        self.note("-")
"""


def test_a_game_trains_and_every_figure_is_about_the_weights_that_are_exported(tmp_path, tiny):
    for name, text in {"code/game.py": GAME, "words/wanted.txt": "0123456789"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (tmp_path / "games.csv").write_text(
        "game,turns\n" + "".join(f"{number},{1 + number % 2}\n" for number in range(20))
    )
    job = {"environment": "code/game.py:Digits", "environment_options": {"log": f"{tmp_path}/log"}, "files": "words"}
    job |= {"data": "games.csv", "reward": None, "steps": 6, "checkpoint": {"best": True}}
    job["validation"] = {"hold_out": 6, "every": 1, "temperature": 1, "answers_per_prompt": 2}
    job["rollout"] = {"prompts_per_step": 3, "answers_per_prompt": 6, "max_new_tokens": 12, "max_turn_tokens": 4}
    write_job(tmp_path, tiny("llama"), **job)
    inventory = write_local_inventory(tmp_path, samplers=[{"format": "w4a8"}])

    launch = yeto("rl", "launch", "--node-inventory", inventory, "--run", "game")

    assert "Rollouts will be quantized to w4a8" in launch.stderr
    log = (tmp_path / "log").read_text()
    assert log.count("+") == log.count("-") > 6 * 18
    metrics = api.metrics("game")
    assert 1 < statistics.fmean(record["turns/mean"] for record in metrics) < 2
    assert all(record["sequences/mean"] == record["turns/mean"] for record in metrics)
    assert abs(metrics[0]["rollout_corr/k3_kl"]) < 0.01 and metrics[0]["timing_s/environment_call"] > 0
    assert sum(record.get("failures/environment", 0) for record in metrics) == 0
    assert yeto_json("rl", "audit", "--deep")["ok"]

    scores = {(record["format"], record["step"]): record for record in api.metrics("game", validation=True)}
    assert sorted(scores) == [("w4a8", step) for step in range(7)]
    answers = yeto_json("rl", "samples", "--validation")
    means = [statistics.fmean(each["reward"] for each in answers if each["row"] == row) for row in range(1, 7)]
    assert scores["w4a8", 6]["reward"] == pytest.approx(statistics.fmean(means))
    assert scores["w4a8", 6]["standard_error"] == pytest.approx(statistics.stdev(means) / 6**0.5, abs=1e-6)
    assert answers[0]["prompt"] == [{"role": "user", "content": "1 + 1?"}]

    gains = api.export("game", tmp_path / "last")["gains"]
    assert [(gain["format"], gain["base"]["reward"], gain["result"]["reward"]) for gain in gains] == [
        ("w4a8", scores["w4a8", 0]["reward"], scores["w4a8", 6]["reward"])
    ]
    best = max(range(7), key=lambda step: (round(scores["w4a8", step]["reward"], 9), step))
    exported = yeto("rl", "export", "game", tmp_path / "best", "--step", "best", "--format", "w8a8").stdout
    assert f"Wrote step {best} " in exported and "not measured" in exported
    run = open_run(tmp_path / "store", "game")
    assert len(run.store.folders(run.stream("bf16"))) < 1 + 7  # with the table of blocks

    # The same weights, rows and seeds give the validation's very answers. The run has its rows, and needs no file.
    (tmp_path / "games.csv").unlink()
    result = api.evaluate(inventory, run="game", step=6, output=tmp_path / "answers.jsonl")
    assert result["reward/mean"] == pytest.approx(scores["w4a8", 6]["reward"]) and result["model"] == "game:6"
    assert result["reward/standard_error"] == pytest.approx(scores["w4a8", 6]["standard_error"], abs=1e-6)
    kept = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [each["answer"] for each in kept] == [each["answer"] for each in answers]
