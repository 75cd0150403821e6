"""Runs on this machine that are interrupted, damaged or fail, with real processes and tiny models."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.cli import assert_nothing_left, status_when, write_job, write_local_inventory, yeto, yeto_json
from tests.support.runs import journal_entries, open_run
from tools.runs import YETO, running
from yeto.exchange.journal.entries import Damaged, Released, Start
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.steps import Step
from yeto.exchange.releases.manifest import Stream

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.mark.long
def test_ctrl_c_leaves_the_run_going_and_a_stopped_run_resumes(tmp_path, tiny):
    write_job(
        tmp_path, tiny("llama"), steps=100_000, release={"every": 2}, algorithm={"name": "dapo"}, optimizer={"lr": 1e-5}
    )
    inventory = write_local_inventory(tmp_path, samplers=({"format": "w8a8"}, {"format": "bf16"}))
    launch = ["rl", "launch", "--node-inventory", str(inventory), "--run", "long"]
    launcher = subprocess.Popen(
        [*YETO, *launch],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job's children ignore it
    )
    assert launcher.stdout.readline().startswith("step ")
    os.killpg(launcher.pid, signal.SIGINT)
    advice = launcher.communicate()[1]
    assert launcher.returncode == 130
    assert "yeto rl stop long" in advice
    assert "--watch" in advice
    assert "Traceback" not in advice

    interrupted_at = yeto_json("rl", "status")["step"]
    status = status_when(
        inventory,
        lambda status: status["step"] > interrupted_at and all(i["state"] == "running" for i in status["islands"]),
    )
    assert status["state"] == "running"
    assert all(psutil.pid_exists(pid) for island in status["islands"] for pid in island["pids"])
    assert status["grid"] == "w8a8"
    assert all(island["probe_gap"] < 0.05 for island in status["islands"][1:])
    assert "going already" in yeto(*launch, "--detach").stderr
    stopped = yeto_json("rl", "stop")
    assert stopped["state"] == "stopped"
    assert not any(island["pids"] for island in stopped["islands"])
    assert_nothing_left(tmp_path)
    assert "[trainer@t]" in yeto("rl", "logs").stdout
    assert "[trainer@t]" not in yeto("rl", "logs", "--island", "s0").stdout

    assert "seed was 0 and is now 5" in yeto(*launch, "--set", "seed=5", status=2).stderr
    run = open_run(tmp_path / "store", "long")
    assert stopped["checkpoint"] == stopped["step"]
    steps = len(journal_entries(run, Step)) + 3
    assert "Shipped no code" in yeto(*launch, "--set", f"steps={steps}").stderr
    assert [island["restarts"] for island in yeto_json("rl", "status")["islands"]] == [0, 0, 0]
    metrics = yeto_json("rl", "metrics")
    assert [record["step"] for record in metrics] == list(range(1, steps + 1))
    assert [bool(record["release/bytes"]) for record in metrics[:4]] == [False, True] * 2
    assert not any(record["reward/alike_groups"] for record in metrics)
    assert all(any(f"rollout_corr/kl/{name}" in record for record in metrics) for name in ("s0", "s1"))
    prompts = [group.prompt for step in journal_entries(run, Step) for group in step.groups]
    assert len(set(prompts)) == len(prompts) == 3 * steps
    assert f"restored checkpoint {stopped['step']}" in yeto("rl", "logs").stdout


def wipe_copies(folder):
    for file in folder.glob("work/runs/*/*/*/releases/*/*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))


@pytest.mark.long
def test_a_replay_gives_the_same_weights_and_a_damaged_release_is_replaced(tmp_path, tiny):
    write_job(tmp_path, tiny("qwen3_moe"), steps=2)
    inventory = write_local_inventory(tmp_path)
    launch = ["rl", "launch", "--node-inventory", inventory, "--run", "r"]
    yeto(*launch)
    shutil.rmtree(tmp_path / "store/runs/r/checkpoints")  # so that the resume replays
    run = open_run(tmp_path / "store", "r")
    stream, first = Stream(run.store, run.stream("w4a8")), journal_entries(run, Released)[-2]

    yeto(*launch, "--set", "steps=100000", "--detach")
    status = status_when(inventory, lambda status: status["step"] > 3)
    again = next(
        entry
        for entry in journal_entries(run, Released)
        if (entry.step, entry.format) == (2, "w4a8") and entry != first
    )
    assert stream.manifest(again.key).digest == stream.manifest(first.key).digest

    sampler = psutil.Process(status["islands"][1]["pids"][0])
    sampler.suspend()
    status_when(
        inventory,
        lambda status: status["waiting_for"] == "samples" and status["step"] == len(journal_entries(run, Step)),
    )
    for each in run.store.objects(stream.folder):
        if each.key.endswith(".pack"):
            run.store.put(each.key, b"noise")
    wipe_copies(tmp_path)
    stuck_at = len(journal_entries(run, Step))
    sampler.resume()
    status_when(inventory, lambda status: status["step"] > stuck_at + 5)
    assert "does not match" in journal_entries(run, Damaged)[0].cause

    # With the trainer held, no newer release can take the damaged one's place before the engine loads it.
    [rank] = running(str(tmp_path), "rank")
    rank.suspend()
    status_when(inventory, lambda status: status["islands"][1]["waiting_for"] == "grants")
    time.sleep(1)
    before, stuck_at = Journal(run).refresh().starts["s0"], len(journal_entries(run, Step))
    wipe_copies(tmp_path)
    running(str(tmp_path), "engine")[0].kill()
    status_when(inventory, lambda _: Journal(run).refresh().starts["s0"] > before)
    rank.resume()
    assert "has changed since it was built" in journal_entries(run, Start)[-1].fault.log
    status_when(inventory, lambda status: status["step"] > stuck_at + 3)
    yeto("rl", "stop")


@pytest.mark.long
def test_a_reward_that_mostly_fails_stops_the_run_with_its_traceback(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    (tmp_path / "digit_rules.py").write_text(
        "# It passes the trial on the first row.\ndef share_of_digits(text):\n    return int(text)\n"
    )
    inventory = write_local_inventory(tmp_path)
    refusal = yeto("rl", "launch", "--node-inventory", inventory, status=1).stderr
    assert "The reward failed in" in refusal
    assert "line 3, in share_of_digits" in refusal
    assert "restarted" not in refusal


@pytest.mark.long
def test_steps_that_are_not_finite_change_nothing_and_five_fail_the_run(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"), steps=9, algorithm={"normalize_advantages": False})
    (tmp_path / "digit_rules.py").write_text("def share_of_digits(text):\n    return sum(map(ord, text)) * 1e25\n")
    failure = yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path), "--run", "r", status=1).stderr
    assert "not finite in 5 steps in a row" in failure
    assert {(each["actor/skipped"], each["actor/grad_norm"]) for each in yeto_json("rl", "metrics")} == {(1, None)}
    assert len({each.digest for each in journal_entries(open_run(tmp_path / "store", "r"), Released)}) == 1
