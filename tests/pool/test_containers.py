"""Containers on an Ascend node with an old Docker, which are both stand-ins, and the flags of other runtimes."""

import json
import os
import shlex
import sys
from types import SimpleNamespace

import pytest

from tests.support import cards
from tests.support.cli import status_when, write_job, write_local_inventory, yeto, yeto_json
from tests.support.fleets import FAKE_VLLM
from tools import pool as pools
from tools.runs import ROOT
from yeto.config.nodes import Node
from yeto.pool.deploy.containers import container_arguments, container_script

# A /dev of its own, which has four NPUs.
WITH_DEVICES = """mount -t tmpfs tmpfs "$0"; cd "$0"; mkdir shm; ln -s /proc/self/fd fd
for name in null zero random urandom; do touch $name; mount --bind /dev/$name $name; done
touch davinci0 davinci1 davinci2 davinci3 davinci_manager; mount --rbind "$0" /dev; cd "$OLDPWD"; exec "$@"
"""


@pytest.fixture
def site(tmp_path):
    if not pools.namespaces_allowed():
        pytest.skip(pools.WITHOUT_NAMESPACES)
    for folder in ("bin", "docker", "dev"):
        (tmp_path / folder).mkdir()
    tables = "".join(f"{count}) echo {shlex.quote(cards.npu_table(count))};;\n" for count in range(1, 5))
    held = "echo 'dcmi model initialized failed, because the device is used. ret is -8020'; exit 187"
    programs = {
        "docker": f'exec {sys.executable} -S {ROOT}/tests/support/fake_docker.py "$@"',
        "vllm": f'exec {sys.executable} {FAKE_VLLM} "$@"',
        "npu-smi": f'[ "$*" = info ] || exit 2\ncase ${{FAKE_CARDS:-4}} in\n{tables}*) {held};; esac',
    }
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "orders.json").write_text('{"token": 5}')
    cards.install_packages(tmp_path / "vendor", torch_npu="2.10.0", vllm="0.30.0", vllm_ascend="0.30.0")
    node = {"name": "npu", "family": "npu", "card": "910B3", "cards": 4, "runtime": "docker", "image": "ascend:1"}
    node |= {"python": sys.executable, "env": {"PYTHONPATH": str(tmp_path / "vendor")}}
    node["engine"] = {"executable": str(tmp_path / "bin/vllm"), "env": {"FAKE_VLLM": str(tmp_path / "orders.json")}}
    user = {
        "prefix": ["unshare", "--mount", "bash", "-ec", WITH_DEVICES, str(tmp_path / "dev")],
        "env": {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FAKE_DOCKER": str(tmp_path / "docker")},
    }

    def inventory(*own_cards):
        sampler = {"role": "sampler", "format": "bf16"}
        role = {"split": [sampler | {"cards": list(own_cards)}]} if own_cards else sampler
        return write_local_inventory(tmp_path, samplers=[], others=[node | role])

    def calls(verb):
        lines = (tmp_path / "docker/calls").read_text().splitlines()
        return [call for call in map(json.loads, lines) if call[0] == verb]

    return SimpleNamespace(user=user, inventory=inventory, calls=calls)


def test_a_container_gets_only_its_own_npus_beside_another_tenants(site, tmp_path, tiny):
    tenant = {"pid": os.getpid(), "labels": [], "cards": ["/dev/davinci0"]}
    (tmp_path / "docker/tenant.container").write_text(json.dumps(tenant))
    yeto("nodes", "check", "--node-inventory", site.inventory(2, 3), **site.user)
    devices = {word for call in site.calls("run") for word in call if word.startswith("/dev/")}
    assert devices == {"/dev/davinci2", "/dev/davinci3", "/dev/davinci_manager"}

    write_job(tmp_path, tiny("llama"))
    dry_run = yeto_json("rl", "launch", "--node-inventory", site.inventory(2, 3), "--dry-run")
    engines = dry_run["nodes"][1]["workers"][0]["engines"]
    assert [engine["env"]["ASCEND_RT_VISIBLE_DEVICES"] for engine in engines] == ["0", "1"]

    refusal = yeto("nodes", "check", "--node-inventory", site.inventory(), status=1, **site.user).stderr
    assert "-8020" in refusal
    assert "leave that card out with `split`" in refusal


def test_a_daemon_that_denies_access_is_not_called_a_missing_image(site, tmp_path):
    (tmp_path / "docker/refusal").write_text("Got permission denied while trying to connect to the Docker daemon")
    refusal = yeto("nodes", "check", "--node-inventory", site.inventory(), status=1, **site.user).stderr
    assert "Got permission denied" in refusal
    assert "usermod -aG docker" in refusal
    assert "cannot find" not in refusal


@pytest.mark.long
def test_a_live_run_is_changed_from_inside_the_container_that_holds_its_npus(site, tmp_path, tiny, leaves_nothing):
    write_job(tmp_path, tiny("llama"), steps=100_000, release={"probe_tolerance": 99})
    inventory = site.inventory(1)
    launch = ["rl", "launch", "--node-inventory", inventory, "--run", "r", "--detach"]
    yeto(*launch, **site.user)
    step = status_when(inventory, lambda status: status["step"])["step"]
    assert not site.calls("exec")
    yeto(*launch, "--set", "optimizer.lr=1e-4", **site.user)
    assert site.calls("exec")
    step = status_when(inventory, lambda status: status["step"] >= step)["step"]
    assert not status_when(inventory, lambda status: status["step"] > step + 2)["excluded"]
    yeto("rl", "stop", "--now", **site.user)


def a_node(**settings):
    usual = {"name": "n", "ssh": "n", "role": "trainer", "cards": 8, "host_memory_gib": 1, "image": "i"}
    return Node(**usual | settings)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"runtime": "podman", "family": "npu"}, ["--pids-limit=-1", "--group-add keep-groups"]),
        ({"runtime": "podman", "family": "cpu", "container_user": "login"}, ["--userns=keep-id", "keep-groups"]),
        ({"runtime": "docker", "family": "npu", "container_user": "login"}, ['--user "$(id -u):$(id -g)"', "id -G"]),
        ({"runtime": "docker", "family": "npu", "fabric": "roce"}, ["--ulimit memlock=-1"]),
        ({"runtime": "docker", "family": "cuda", "fabric": "ib"}, ["memlock=-1", "--device=/dev/nvidiactl"]),
    ],
)
def test_a_runtime_gets_the_flags_that_its_site_needs(settings, flags):
    command = " ".join(container_arguments(a_node(**settings)))
    assert [flag for flag in flags if flag not in command] == []
    assert "--pull" not in command


def test_secrets_among_a_containers_arguments_are_in_no_output_and_no_argv():
    arguments = ["-e", "HF_TOKEN=hush1", "-eAPI_KEY2=hush2", "--env=https_proxy=http://user:hush3@proxy"]
    node = a_node(runtime="docker", family="cpu", container_args=arguments)
    argv = container_script(node, [], ["bash"], []).splitlines()[-1]
    assert "HF_TOKEN" in argv
    assert "hush" not in f"{argv} {container_arguments(node)} {node.without_secrets()}"
