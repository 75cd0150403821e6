"""A game, from its launch to the weights that a user takes away."""

import json
import statistics

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.runs import open_run
from yeto import api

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


@pytest.fixture(scope="module", autouse=True)
def launch_messages(module_folder, tiny):
    """The run is this file's only launch, so commands find it without its name."""
    for name, text in {"code/game.py": GAME, "words/wanted.txt": "0123456789"}.items():
        (module_folder / name).parent.mkdir()
        (module_folder / name).write_text(text)
    rows = "".join(f"{number},{1 + number % 2}\n" for number in range(20))
    (module_folder / "games.csv").write_text(f"game,turns\n{rows}")
    write_job(
        module_folder,
        tiny("llama"),
        environment="code/game.py:Digits",
        environment_options={"log": f"{module_folder}/log"},
        files="words",
        data="games.csv",
        reward=None,
        steps=6,
        checkpoint={"best": True},
        validation={"hold_out": 6, "every": 1, "temperature": 1, "answers_per_prompt": 2},
        rollout={"prompts_per_step": 3, "answers_per_prompt": 6, "max_new_tokens": 12, "max_turn_tokens": 4},
    )
    inventory = write_local_inventory(module_folder, samplers=[{"format": "w4a8"}])
    return yeto("rl", "launch", "--node-inventory", inventory, "--run", "game").stderr


@pytest.fixture(scope="module")
def scores():
    """The validations, by their step."""
    return {record["step"]: record for record in api.metrics("game", validation=True)}


@pytest.fixture(scope="module")
def held_out_answers():
    return yeto_json("rl", "samples", "--validation")


def test_the_launch_names_the_format_of_the_rollouts(launch_messages):
    assert "Rollouts will be quantized to w4a8" in launch_messages


def test_every_episode_is_closed(module_folder):
    log = (module_folder / "log").read_text()
    assert log.count("+") == log.count("-") > 6 * 18


def test_a_game_trains_with_a_sequence_for_each_turn():
    metrics = api.metrics("game")
    assert 1 < statistics.fmean(record["turns/mean"] for record in metrics) < 2
    assert all(record["sequences/mean"] == record["turns/mean"] for record in metrics)
    assert abs(metrics[0]["rollout_corr/k3_kl"]) < 0.01
    assert metrics[0]["timing_s/environment_call"] > 0
    assert sum(record.get("failures/environment", 0) for record in metrics) == 0
    assert yeto_json("rl", "audit", "--deep")["ok"]


def test_each_step_is_validated_once_and_in_the_served_format():
    validations = api.metrics("game", validation=True)
    assert sorted((record["format"], record["step"]) for record in validations) == [("w4a8", step) for step in range(7)]


def test_a_validations_figures_come_from_its_stored_answers(scores, held_out_answers):
    means = [
        statistics.fmean(answer["reward"] for answer in held_out_answers if answer["row"] == row) for row in range(1, 7)
    ]
    assert scores[6]["reward"] == pytest.approx(statistics.fmean(means))
    assert scores[6]["standard_error"] == pytest.approx(statistics.stdev(means) / 6**0.5, abs=1e-6)
    assert held_out_answers[0]["prompt"] == [{"role": "user", "content": "1 + 1?"}]


def test_an_export_gives_the_gain_of_the_weights_that_it_writes(scores, tmp_path):
    [gain] = api.export("game", tmp_path / "last")["gains"]
    assert gain["format"] == "w4a8"
    assert (gain["base"]["reward"], gain["result"]["reward"]) == (scores[0]["reward"], scores[6]["reward"])


def test_the_best_step_is_kept_and_in_another_format_is_called_unmeasured(scores, module_folder, tmp_path):
    best = max(scores, key=lambda step: (round(scores[step]["reward"], 9), step))
    printed = yeto("rl", "export", "game", tmp_path / "best", "--step", "best", "--format", "w8a8").stdout
    assert f"Wrote step {best} " in printed
    assert "not measured" in printed
    run = open_run(module_folder / "store", "game")
    assert len(run.store.folders(run.stream("bf16"))) < 1 + 7  # with the table of blocks


@pytest.mark.long
def test_eval_of_a_run_gives_its_validations_very_answers(scores, held_out_answers, module_folder, tmp_path):
    (module_folder / "games.csv").unlink()  # the run has its rows

    result = api.evaluate(module_folder / "nodes.yaml", run="game", step=6, output=tmp_path / "answers.jsonl")

    assert result["model"] == "game:6"
    assert result["reward/mean"] == pytest.approx(scores[6]["reward"])
    assert result["reward/standard_error"] == pytest.approx(scores[6]["standard_error"], abs=1e-6)
    kept = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [answer["answer"] for answer in kept] == [answer["answer"] for answer in held_out_answers]
