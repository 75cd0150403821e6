"""A plan, and a resume, from what a real run measured."""

import statistics

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from yeto import api
from yeto.api.run_lookup import open_journal


@pytest.fixture(scope="module")
def inventory(module_folder, tiny):
    write_job(module_folder, tiny("llama"))
    inventory = write_local_inventory(module_folder)
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "r", "--set", "steps=3")
    return inventory


def plan(inventory, *arguments):
    return yeto_json("rl", "plan", "--node-inventory", inventory, "--run", "r", *arguments)


def test_the_plan_has_the_runs_lengths_and_times(inventory):
    steps = api.metrics("r", node_inventory=inventory)
    found = plan(inventory)
    trainer_s = statistics.median(step["timing_s/step"] - step["timing_s/gen"] for step in steps)
    sampling_s = statistics.median(step["timing_s/step"] * (1 - step["idle/sampler"]) for step in steps)
    assert found["lengths"]["from"] == "run"
    assert found["lengths"]["mean"] == round(statistics.fmean(step["response_length/mean"] for step in steps))
    assert found["step_s"] == pytest.approx(trainer_s, abs=0.002)
    assert found["balance"]["sampling_s"] == pytest.approx(sampling_s, abs=0.002)


def test_another_batch_takes_only_the_runs_lengths(inventory):
    text = yeto("rl", "plan", "--node-inventory", inventory, "--run", "r", "--set", "rollout.prompts_per_step=7").stdout
    assert "steps of the run r: lengths. Its times count only for the same" in text


def test_an_unknown_run_is_refused(inventory):
    assert "has no run named 'x'" in yeto("rl", "plan", "--node-inventory", inventory, "--run", "x", status=2).stderr


@pytest.mark.long
def test_a_resume_is_planned_for_the_measured_length(inventory):
    journal = open_journal("r", None, inventory)
    assert journal.refresh().spec.job.rollout.mean_new_tokens is None
    measured = plan(inventory)["lengths"]["mean"]
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "r", "--set", "steps=4")
    assert journal.refresh().spec.job.rollout.mean_new_tokens == measured
