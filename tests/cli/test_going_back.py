"""From a flawed run back to before its flaw, by the commands that a user would type."""

import json
import shlex

import pytest

from tests.support.cli import leaving_nothing, write_job, write_local_inventory, yeto, yeto_json
from tests.support.runs import journal_entries, open_run
from tools import bench_going_back
from yeto.exchange.journal.entries import Released

REWARDS = """
def digits(solution_str):
    return sum(map(str.isdigit, solution_str)) / 6

def letters(solution_str):
    return sum(map(str.isalpha, solution_str)) / 6
"""
FLAW_STEP = 3


def launch_flawed(folder, model, trainer=None, format="w4a8"):
    """The source `late` joins at step 3, and rewards letters. Only the last step has a checkpoint."""
    write_job(
        folder,
        model,
        steps=6,
        reward={"early": "rewards.py:digits", "late": "rewards.py:letters"},
        prompts={"weights": {"early": {1: 1, FLAW_STEP: 0}, "late": {1: 0, FLAW_STEP: 1}}},
        checkpoint={"keep_releases": True},
        release={"full_every": 2},
    )
    rows = [{"prompt": f"{a} + 1?", "answer": a + 1, "data_source": ("early", "late")[a % 2]} for a in range(20)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    write_local_inventory(folder, trainer, [{"format": format}])
    launch = ["--node-inventory", "nodes.yaml", "--run", "flawed", "--set", "rollout.staleness=0"]
    yeto("rl", "launch", *launch, cwd=folder)


def launch_the_printed_branch(folder):
    rescored = yeto_json("rl", "rescore", "flawed", "--reward", "{late: rewards.py:digits}", cwd=folder)
    yeto(*shlex.split(rescored["command"])[1:], "--set", f"steps={FLAW_STEP}", cwd=folder)
    return rescored


def digest_before_the_flaw(folder, run, format):
    releases = journal_entries(open_run(folder / "store", run), Released)
    return next(each.digest for each in releases if (each.step, each.format) == (FLAW_STEP - 1, format))


@pytest.fixture(scope="module")
def folder(module_folder, tiny):
    launch_flawed(module_folder, tiny("llama"))
    return module_folder


@pytest.mark.long
def test_the_branch_that_rescore_prints_starts_from_the_very_policy_of_a_step_without_a_checkpoint(folder):
    rescored = launch_the_printed_branch(folder)
    assert (rescored["first_step"], rescored["from_step"]) == (FLAW_STEP, FLAW_STEP - 1)
    assert digest_before_the_flaw(folder, "flawed-mended", "w4a8") == digest_before_the_flaw(folder, "flawed", "w4a8")
    assert yeto_json("rl", "audit", "flawed-mended", cwd=folder)["ok"]
    assert yeto_json("rl", "rescore", "flawed-mended", cwd=folder)["changed"] == 0


def test_bisect_scores_a_few_kept_steps_and_finds_where_the_score_moved(folder):
    job = {"model": "unused", "data": "rows.jsonl", "reward": "rewards.py:letters", "rollout": {"max_new_tokens": 6}}
    job["validation"] = {"hold_out": 16, "temperature": 1, "answers_per_prompt": 8}
    (folder / "letters.yaml").write_text(json.dumps(job))
    arguments = ["flawed", "--node-inventory", "nodes.yaml", "--job", "letters.yaml", "--steps", "2:"]
    found = yeto_json("rl", "bisect", *arguments, cwd=folder)
    assert FLAW_STEP <= found["step"] <= FLAW_STEP + 2
    assert found["curve"][-1]["reward"] > found["curve"][0]["reward"]
    assert {sample["data_source"] for sample in found["favoured"]} == {"late"}


def test_status_and_rows_show_the_sources_apart(folder):
    sources = yeto_json("rl", "status", "flawed", cwd=folder)["sources"]
    assert [(each["data_source"], each["share"]) for each in sources] == [("late", 0.8), ("early", 0.2)]
    assert "DATA SOURCE  SHARE" in yeto("rl", "status", "flawed", cwd=folder).stdout
    rows = yeto_json("rl", "rows", "flawed", "--source", "late", cwd=folder)
    assert sum(row["groups"] for row in rows) == 12
    samples = yeto_json("rl", "samples", "flawed", "--row", rows[0]["row"], cwd=folder)
    assert rows[0]["reward"] == pytest.approx(sum(each["reward"] for each in samples) / len(samples))


@pytest.mark.long
@pytest.mark.parametrize("format", ["w4a8", "bf16"])
def test_two_ranks_of_an_moe_start_from_a_release(tmp_path, tiny, format):
    with leaving_nothing(tmp_path):
        launch_flawed(tmp_path, tiny("qwen3_moe"), {"cards": 2}, format)
        launch_the_printed_branch(tmp_path)
    assert digest_before_the_flaw(tmp_path, "flawed-mended", format) == digest_before_the_flaw(
        tmp_path, "flawed", format
    )


@pytest.mark.long
def test_the_examples_flaw_is_found_and_its_branch_recovers(tmp_path):
    with leaving_nothing(tmp_path):
        bench_going_back.make_inputs(tmp_path)
        figures = bench_going_back.go_back(tmp_path, seed=0)
    assert abs(figures["bisect_step"] - bench_going_back.FLAW_STEP) <= 2
    assert figures["first_step"] == bench_going_back.FLAW_STEP
    assert figures["flawed"]["cheating"] > 0.7
    assert figures["branch"]["cheating"] < 0.1
