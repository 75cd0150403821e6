"""Nodes from the user's own `provision` and `release` commands."""

import os

import pytest
import yaml

from tests.support.cli import status_when, write_job, yeto, yeto_json
from tools.runs import ROOT
from yeto.config.inventory import load_inventory
from yeto.pool import rentals

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def write_inventory(folder, provision="yes local | head -n $YETO_NODES", **defaults):
    content = {
        "store": "file://store",
        "provision": f'echo "rent $YETO_RUN" >>ledger; {provision}',
        "release": 'echo "release $YETO_RUN" >>ledger',
        "defaults": {"family": "cpu", "host_memory_gib": 4, "work_dir": str(folder / "work"), **defaults},
        "nodes": [{"role": "trainer", "count": 1, "price_per_hour": 7}, {"role": "sampler", "count": 1}],
    }
    (folder / "nodes.yaml").write_text(yaml.safe_dump(content))
    return folder / "nodes.yaml"


def ledger(folder):
    return (folder / "ledger").read_text().splitlines()


@pytest.mark.parametrize(
    ("settings", "status", "cause"),
    [
        ({"provision": "exit 4"}, 1, "`provision` command failed with status 4"),
        ({"provision": "echo Launching a cluster"}, 2, "Send its other output to stderr"),
        ({"provision": "echo local"}, 2, "printed 1 targets"),
        ({"host_memory_gib": 99_999}, 1, "the preflight failed"),
    ],
)
def test_a_launch_that_fails_releases_its_nodes(tmp_path, tiny, settings, status, cause):
    write_job(tmp_path, tiny("llama"))
    inventory = write_inventory(tmp_path, **settings)
    assert cause in yeto("rl", "launch", "--node-inventory", inventory, "--run", "r", status=status).stderr
    assert ledger(tmp_path) == ["rent r", "release r"]


def test_nothing_is_rented_for_a_dry_run_or_a_check(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    inventory = write_inventory(tmp_path)
    yeto("rl", "launch", "--node-inventory", inventory, "--dry-run")
    assert "only `yeto rl launch`" in yeto("nodes", "check", "--node-inventory", inventory, status=2).stderr
    assert not (tmp_path / "ledger").exists()


@pytest.mark.long
def test_nodes_are_released_by_a_following_launcher_and_else_by_stop(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    inventory = write_inventory(tmp_path)
    launch = ["rl", "launch", "--node-inventory", inventory, "--run", "r"]
    assert yeto_json(*launch)["idle_nodes"] is None
    assert ledger(tmp_path) == ["rent r", "release r"]
    yeto(*launch)
    assert len(ledger(tmp_path)) == 2  # a run that has finished needs no node

    yeto(*launch, "--set", "steps=5", "--detach")
    status_when(inventory, lambda status: status["state"] == "finished")
    assert "rented nodes stand idle, at 7 an hour" in yeto("rl", "status").stdout
    assert len(ledger(tmp_path)) == 3
    for _ in range(2):
        yeto("rl", "stop")
    assert ledger(tmp_path)[2:] == ["rent r", "release r"]
    assert yeto_json("rl", "status")["idle_nodes"] is None


def test_the_skypilot_example_names_the_aliases_that_skypilot_writes(tmp_path, monkeypatch):
    (tmp_path / "sky").write_text(f'#!/bin/sh\necho "$@" | tee -a {tmp_path}/calls\n')
    (tmp_path / "sky").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    inventory = rentals.provision(load_inventory(ROOT / "inventories/skypilot.yaml"), "r", print)
    rentals.release(inventory, "r", print)
    assert [node.ssh for node in inventory.nodes] == ["yeto-r", "yeto-r-worker1", "yeto-r-worker2"]
    launch, down = (tmp_path / "calls").read_text().splitlines()
    assert launch.startswith("launch --yes --cluster yeto-r --num-nodes 3")
    assert down == "down --yes yeto-r"
