"""Stores that fail under a live run, and launches that meet each other."""

import contextlib
import json
import os
import subprocess
import time

import pytest

from tests.support import fake_oss
from tests.support.cli import status_when, write_job, write_local_inventory, yeto, yeto_json
from tests.support.runs import journal_entries, open_run
from tools import pool as pools
from tools.runs import YETO, run_processes, running
from tools.servers import wait_until
from yeto.exchange.journal.entries import Released

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("leaves_nothing")]
ENDLESS = {"steps": 100_000, "optimizer": {"lr": 1e-4}}


@contextlib.contextmanager
def mounted(folder, *source):
    if not pools.namespaces_allowed():
        pytest.skip(pools.WITHOUT_NAMESPACES)
    subprocess.run(["mount", "--mkdir", *source, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def goes_on(inventory):
    step = status_when(inventory, lambda status: status["state"] == "running")["step"]
    return status_when(inventory, lambda status: status["step"] > step + 4)


def start(*arguments):
    return subprocess.Popen([*YETO, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_run_waits_for_a_full_disk_and_a_vanished_mount_and_frees_its_cards_in_a_long_outage(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"), **ENDLESS, faults={"hold_s": 15, "silence_s": 8, "max_restarts": 0})
    inventory = write_local_inventory(tmp_path)
    store = tmp_path / "store"
    (tmp_path / "empty").mkdir()
    with mounted(store, "-t", "tmpfs", "-o", "size=64m", "tmpfs"):
        yeto("rl", "launch", "--node-inventory", inventory, "--run", "r", "--detach")
        before = goes_on(inventory)

        fill = ["timeout", "6", "sh", "-c", "while :; do cat /dev/zero >>filler; done 2>/dev/null"]
        subprocess.run(fill, cwd=store, check=False)
        (store / "filler").unlink()
        status_when(inventory, lambda status: "No space left" in " ".join(status["warnings"]))
        with mounted(store, "--bind", tmp_path / "empty"):
            time.sleep(4)
        after = goes_on(inventory)
        assert [island["pids"][0] for island in after["islands"]] == [island["pids"][0] for island in before["islands"]]

        with mounted(store, "--bind", tmp_path / "empty"):
            workers = ("rank", "sampler", "engine")
            wait_until(lambda: not any(running(str(tmp_path), kind) for kind in workers), "free cards", 60, pause=1)
            assert len(running(str(tmp_path), "agent")) == 2
        status_when(inventory, lambda status: status["last_fault"])
        status = goes_on(inventory)
        assert "is away" in status["last_fault"]["remedy"]
        assert not status["excluded"]
        yeto("rl", "stop")
        assert yeto_json("rl", "audit", "--deep")["ok"]
        assert not list((tmp_path / "empty").iterdir())


def test_a_following_launcher_hands_on_the_keys_that_its_profile_renews(tmp_path, tiny):
    (tmp_path / "bucket").mkdir()
    bucket = fake_oss.FakeOss(tmp_path / "bucket")

    def issue(key):
        bucket.key_id = key
        keys = {
            "Version": 1,
            "AccessKeyId": key,
            "SecretAccessKey": "not-in-any-log",
            "SessionToken": "token-of-an-hour",
        }
        (tmp_path / "keys.json").write_text(json.dumps(keys))

    issue("first")
    # Only the launcher can run it, as with a token that needs the user's own login.
    (tmp_path / "renew").write_text(f'#!/bin/sh\n[ -z "$YETO_WORK" ] && cat {tmp_path}/keys.json\n')
    (tmp_path / "renew").chmod(0o755)
    (tmp_path / "aws").write_text(f"[default]\ncredential_process = {tmp_path}/renew\n")
    write_job(tmp_path, tiny("llama"), **ENDLESS)
    inventory = write_local_inventory(tmp_path)
    store = f"{{url: 's3://runs', endpoint: {fake_oss.HOST}, addressing: virtual}}"
    inventory.write_text(inventory.read_text().replace("file://store", store))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
        patch.setenv("AWS_CA_BUNDLE", str(bucket.certificate))
        patch.setenv("https_proxy", f"http://127.0.0.1:{bucket.server_port}")
        patch.setenv("no_proxy", "127.0.0.1")
        with start("rl", "launch", "--node-inventory", inventory, "--run", "r") as launcher:
            try:
                wait_until(lambda: "runs/r/metrics/0000000002" in bucket.objects, "two steps", seconds=120)
                issue("second")
                status = goes_on(inventory)
            finally:
                yeto("rl", "stop", "--node-inventory", inventory)
                output = launcher.communicate()[0]
    bucket.shutdown()
    assert launcher.returncode == 0
    assert "The store's keys are temporary" in output
    assert status["last_fault"] is None
    assert not list(tmp_path.glob("work/**/keys.json"))
    assert not any(b"not-in-any-log" in content for content, _ in bucket.objects.values())


def test_two_runs_of_one_name_keep_their_own_checkpoints_on_a_shared_mount(tmp_path, tiny):
    mount = tmp_path / "mount"
    mount.mkdir()
    write_job(tmp_path, tiny("llama"), checkpoint={"store": str(mount), "every": 3})
    launch = ["rl", "launch", "--node-inventory", write_local_inventory(tmp_path), "--run", "r"]
    other_store = ["--store", f"file://{tmp_path}/other"]
    yeto(*launch)
    [own_file] = mount.rglob("*.safetensors")
    yeto(*launch, *other_store, "--set", "optimizer.lr=0.1")
    yeto(*launch, "--set", "steps=4")
    releases = journal_entries(open_run(tmp_path / "store", "r"), Released)
    first, restored = (release.digest for release in releases if (release.step, release.format) == (3, "w8a8"))
    assert first == restored
    assert own_file.stat().st_mode == (own_file.parent / "CHECKPOINT.json").stat().st_mode

    yeto("rl", "prune", "r", "--all", "--yes")
    assert not own_file.exists()
    assert yeto_json("rl", "audit", "--deep", *other_store)["ok"]
    (tmp_path / "reward.py").write_text("def score(**_):\n    return 1\n")
    assert "warning: " in yeto(*launch, "--set", "steps=12").stderr.rpartition("waiting")[2]
    assert yeto_json("rl", "audit", "--deep")["recoveries"] == []


def test_a_slow_launch_leaves_alone_a_faster_one_and_a_stop(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"), **ENDLESS)
    inventory = write_local_inventory(tmp_path)
    (tmp_path / "slow.sh").write_text(f"cd {tmp_path}; touch waiting; until [ -e gate ]; do sleep 0.1; done\n")
    slow = tmp_path / "slow.yaml"
    slow.write_text(inventory.read_text().replace("defaults:\n", f"defaults:\n  setup: {tmp_path}/slow.sh\n"))
    launch = ["rl", "launch", "--run", "r", "--detach", "--node-inventory"]

    @contextlib.contextmanager
    def overtaking(*options):
        rival = start(*launch, slow, *options)
        wait_until((tmp_path / "waiting").exists, "the slow launch to reach its nodes", seconds=60)
        yield
        (tmp_path / "gate").touch()
        outputs.append(rival.communicate()[0])
        assert rival.returncode == 1, outputs
        for name in ("gate", "waiting"):
            os.remove(tmp_path / name)

    outputs = []
    yeto(*launch, inventory)
    yeto("rl", "stop", "--now")
    with overtaking():
        yeto("rl", "stop")
    assert "was stopped while this launch checked" in outputs[0]
    assert not run_processes(str(tmp_path))

    with overtaking("--set", "optimizer.lr=0.5"):
        yeto(*launch, inventory)
    assert "this one was not applied" in outputs[1]
    assert goes_on(inventory)["last_fault"] is None
    yeto("rl", "stop", "--now")


def test_a_killed_trainer_is_replaced_by_the_process_that_stood_by(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"), **ENDLESS)
    inventory = write_local_inventory(tmp_path)
    yeto("rl", "launch", "--node-inventory", inventory, "--detach")
    wait_until(lambda: list(tmp_path.glob("work/runs/*/*/standby-*")), "a standby", seconds=90, pause=1)
    earlier = {process.pid for process in run_processes(str(tmp_path))}
    running(str(tmp_path), "rank")[0].kill()
    status_when(inventory, lambda status: status["last_fault"])
    trainer = goes_on(inventory)["islands"][0]
    assert trainer["restarts"] == 1
    assert trainer["pids"][0] in earlier
    yeto("rl", "stop")
    assert yeto_json("rl", "audit", "--deep")["ok"]
