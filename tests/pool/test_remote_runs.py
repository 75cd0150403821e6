"""The loop across real sshd nodes and MinIO."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import assert_nothing_left, write_job, yeto, yeto_json
from tools.runs import ROOT, run_processes
from tools.servers import KEYS, wait_until


@pytest.mark.long
def test_the_quick_start_runs_on_separate_hosts_without_its_launcher(pool, smol, tmp_path):
    (pool.home("n1") / ".bashrc").write_text("echo welcome; echo '{\"noise\": 1}'\n")
    nodes = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n3", "role": "sampler"}]
    inventory = pool.write_inventory(tmp_path / "nodes.yaml", nodes, job=str(ROOT / "inventories/job.yaml"))
    head = {"prefix": pool.inside("head")}
    settings = ["--set", "steps=3", "--set", "rollout.staleness=0", "--set", "rollout.prompts_per_step=6"]
    settings += ["--set", "algorithm.entropy_bonus=0.001"]  # so the weights move even if no answer is right

    launched = yeto("rl", "launch", "--node-inventory", inventory, "--run", "quick", "--detach", *settings, **head)

    assert "through the store" in launched.stderr  # the nodes reach no hub
    secret = KEYS["AWS_SECRET_ACCESS_KEY"]
    assert not any(secret in " ".join(process.cmdline()) for process in run_processes("quick-"))
    status = yeto_json("rl", "status", "--watch", **head)
    assert (status["state"], status["step"]) == ("finished", 3), status["reason"]
    assert_nothing_left("quick-")
    metrics, lines = yeto_json("rl", "metrics", **head), yeto_json("rl", "logs", **head)
    assert sum(record["release/changed_codes"] for record in metrics) > 0
    assert all(abs(record["rollout_corr/kl"]) < 0.1 and record["staleness/max"] == 0 for record in metrics)
    published, served = (
        [line["text"].split()[-1] for line in lines if word in line["text"]] for word in ("published", "serving")
    )
    assert len(served) >= 3
    assert served == published[: len(served)]
    assert len(set(published)) > 1
    for folder in (pool.home("n1") / ".yeto/runs", pool.home("n3") / ".yeto/runs", pool.folder / "minio/data/runs"):
        assert subprocess.run(["grep", "-rlF", secret, folder], capture_output=True).stdout == b""


def test_a_trainer_on_two_nodes_and_names_that_are_not_shell(pool, tiny, tmp_path):
    odd = 'it\'s $(touch pwned) "x"'
    (folder := tmp_path / odd).mkdir()
    write_job(folder, shutil.copytree(tiny("llama"), folder / "model"))
    nodes = [
        {"ssh": "n1", "name": odd, "role": "trainer", "work_dir": f"~/{odd}", "env": {"ODD": odd}},
        {"ssh": "n2", "work_dir": odd, "split": [{"role": "trainer", "cards": [0]}, {"role": "sampler", "cards": [1]}]},
    ]
    inventory = pool.write_inventory(folder / "nodes.yaml", nodes)

    status = yeto_json("rl", "launch", "--node-inventory", inventory, "--run", "wide", prefix=pool.inside("head"))

    assert (status["state"], status["islands"][0]["nodes"]) == ("finished", [odd, "n2"])
    assert all(record["release/changed_codes"] > 0 for record in yeto_json("rl", "metrics", prefix=pool.inside("head")))
    assert (pool.home("n1") / odd / "shipped").is_dir()
    assert not list(pool.folder.rglob("pwned"))
    assert_nothing_left("wide-")


@pytest.fixture(scope="module")
def container_node(isolated_pool, podman):
    """n2, with an image that is only a frame for this machine's own programs."""
    home = isolated_pool.home("n2")
    options = "--storage-driver vfs --cgroup-manager cgroupfs --events-backend file --network-config-dir /run/networks"
    (home / "bin/podman").write_text(f'#!/bin/sh\nexec /usr/bin/podman {options} "$@"\n')
    (home / "bin/podman").chmod(0o755)
    for folder in ("usr", "tmp", "etc"):
        (home / "frame" / folder).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (home / "frame" / link).symlink_to(f"usr/{link}")

    def on_node(command):
        ssh = [*isolated_pool.inside("head"), "ssh", "-F", isolated_pool.ssh_config, "n2", command]
        return subprocess.run(ssh, check=True, capture_output=True, text=True).stdout

    on_node("tar -C frame -c . | podman import -q - localhost/frame:1")
    folders = {"/usr", *(each for each in (sys.prefix, sys.base_prefix) if not Path(each).is_relative_to("/usr"))}
    entry = {
        "ssh": "n2",
        "runtime": "podman",
        "image": "localhost/frame:1",
        "mounts": [f"{each}:{each}:ro" for each in folders],
    }
    entry["container_args"] = ["--cgroups=disabled", "--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]
    return entry, on_node


@pytest.mark.long
def test_a_sampler_in_a_container_is_found_and_removed_by_label(pool, container_node, tiny, tmp_path):
    entry, on_node = container_node
    write_job(tmp_path, tiny("llama"), steps=100_000)
    inventory = pool.write_inventory(
        tmp_path / "nodes.yaml", [{"ssh": "n1", "role": "trainer"}, {**entry, "role": "sampler"}]
    )
    head = {"prefix": pool.inside("head")}
    yeto("rl", "launch", "--node-inventory", inventory, "--run", "boxed", "--detach", **head)
    try:
        wait_until(lambda: yeto_json("rl", "status", **head)["step"] > 1, "two steps", seconds=120)
        [container] = on_node("podman ps -q --filter label=yeto.run").split()
        assert KEYS["AWS_SECRET_ACCESS_KEY"] not in on_node(f"podman inspect {container}")
        for process in run_processes("boxed-"):  # a frozen agent never acknowledges the stop
            if process.cmdline()[-1] == "yeto.agent":
                process.suspend()
    finally:
        yeto("rl", "stop", **head)
    assert on_node("podman ps -aq") == ""
    assert_nothing_left("boxed-")


def test_a_missing_image_is_named(pool, container_node, tmp_path):
    nodes = [{"ssh": "n1", "role": "trainer"}, {**container_node[0], "image": "localhost/absent:2", "role": "sampler"}]
    refusal = yeto(
        "nodes",
        "check",
        "--node-inventory",
        pool.write_inventory(tmp_path / "n.yaml", nodes),
        status=1,
        prefix=pool.inside("head"),
    )
    assert "n2: podman cannot find the image localhost/absent:2" in refusal.stderr


@pytest.mark.long
def test_certify_passes_on_the_cpu_pool_and_its_report_has_no_secret(pool, tmp_path):
    nodes = [{"ssh": "n1", "role": "trainer", "env": {"MY_TOKEN": "hunter2hunter2"}}, {"ssh": "n2", "role": "sampler"}]
    inventory = pool.write_inventory(tmp_path / "nodes.yaml", nodes)
    report = yeto_json(
        "nodes", "certify", "--node-inventory", inventory, "-o", tmp_path / "report.json", prefix=pool.inside("head")
    )
    assert report["ok"]
    assert len(report["checks"]) == 6
    assert 0 < report["islands"][1]["probe_gap"] < 0.1
    assert report["kernels"]["n1"]["grouped_product"] == "torch grouped_mm"
    text = (tmp_path / "report.json").read_text()
    assert "transformers" in text
    assert "hunter2" not in text
    assert KEYS["AWS_SECRET_ACCESS_KEY"] not in text
    assert_nothing_left("certify-")
