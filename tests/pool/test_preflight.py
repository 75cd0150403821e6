"""`yeto nodes` against real sshd nodes, with stand-ins for the card tools."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.support import cards
from tests.support.cli import write_job, yeto, yeto_json
from tools import servers
from tools.runs import run_processes
from yeto.pool.deploy.wheels import NODE_REQUIREMENTS

HEALTHY_PORT = {
    "*-link*": "link status: UP",
    "*-net_health*": "net health status: Success",
    "*-tls*": "dev_id:0, tls switch[0](0:disable, 1:enable)",
}
PAIR = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "sampler"}]


@pytest.fixture
def check(pool, tmp_path):
    def run(nodes, *options, status=0, env=None, **sections):
        inventory = pool.write_inventory(tmp_path / "nodes.yaml", nodes, **sections)
        reply = yeto_json(
            "nodes",
            "check",
            "--node-inventory",
            inventory,
            *options,
            status=status,
            prefix=pool.inside("head"),
            env=env,
        )
        return {node["name"]: " ".join(node["problems"]) for node in reply["nodes"]}, reply

    return run


@pytest.fixture
def accelerators(pool, tmp_path):
    """n1 has PPUs, and n2 and n3 are one Ascend island."""
    cards.install_packages(tmp_path / "vendor", torch_npu="2.10.0", vllm="0.30.0", vllm_ascend="0.30.0")
    replies = {"*memory.total*": cards.query_rows(2, "PPU-ZW810E", 98304), "*ecc*": "0, 0\n1, 0"}
    for tool in ("ppu-smi", "nvidia-smi"):
        cards.install_tool(pool.home("n1") / "bin", tool, replies)
    for name in ("n2", "n3"):
        cards.install_tool(pool.home(name) / "bin", "npu-smi", {"info": cards.npu_table(2, first_id=4)})
        cards.install_tool(
            pool.home(name) / "bin", "hccn_tool", {f'"-i "[45]{query}': reply for query, reply in HEALTHY_PORT.items()}
        )
    (tmp_path / "setup.sh").write_text(f"set -eu\necho noise\nexport PYTHONPATH={tmp_path}/vendor\n")
    # Whether memory may be locked depends on who runs the tests.
    ppus = {"family": "ppu", "card": "810E", "cards": 2, "fabric": "roce", "skip_checks": "limits"}
    ascend = {
        "role": "sampler",
        "family": "npu",
        "card": "Ascend 910B3",
        "cards": 2,
        "island": "ascend",
        "setup": f"{tmp_path}/setup.sh",
    }
    yield [
        {"ssh": "n1", "role": "trainer", **ppus},
        {"ssh": "n2", **ascend},
        {"ssh": "n3", **ascend},
    ]
    for name in pool.addresses:
        for tool in [*pool.home(name).glob("bin/*-smi"), *pool.home(name).glob("bin/hccn_tool")]:
            tool.unlink()


@pytest.fixture
def neighbours(pool, accelerators):
    """The Ascend island on n1 and n2, which share a network, and the PPUs on n3."""
    for tool in ("ppu-smi", "nvidia-smi"):
        shutil.move(pool.home("n1") / "bin" / tool, pool.home("n3") / "bin")
    for tool in ("npu-smi", "hccn_tool"):
        shutil.move(pool.home("n3") / "bin" / tool, pool.home("n1") / "bin")
    return [{**node, "ssh": target} for node, target in zip(accelerators, ("n3", "n1", "n2"), strict=True)]


def test_ppu_and_ascend_nodes_pass_and_a_second_check_ships_nothing(check, neighbours):
    problems, reply = check(neighbours)
    assert not any(problems.values())
    assert [(card["index"], card["npu_id"]) for card in reply["nodes"][1]["cards"]] == [(0, 4), (1, 5)]
    assert check(neighbours)[1]["shipped_bytes"] == 0


def test_a_launch_on_cards_starts_torchrun_in_the_islands_environment(pool, neighbours, tiny, tmp_path):
    """There is no card behind the stand-ins, so the trainer fails, and the launch must clear every node."""
    write_job(tmp_path, tiny("qwen3_moe"))
    inventory = pool.write_inventory(tmp_path / "nodes.yaml", neighbours)
    failure = yeto(
        "rl",
        "launch",
        "--node-inventory",
        inventory,
        "--run",
        "cards",
        "--set",
        "faults.max_restarts=0",
        status=1,
        prefix=pool.inside("head"),
    ).stderr
    assert "The worker of trainer on n3 lost rank" in failure
    assert not run_processes("cards-")
    plans = {
        name: yaml.safe_load(next(pool.home(name).glob(".yeto/runs/cards-*/*/assignment.json")).read_text())["workers"][
            0
        ]
        for name in ("n3", "n2")
    }
    dry_run = yeto_json("rl", "launch", "--node-inventory", inventory, "--dry-run")
    [shown] = next(node["workers"] for node in dry_run["nodes"] if node["name"] == "n2")
    assert [engine["argv"] for engine in shown["engines"]] == [engine["argv"] for engine in plans["n2"]["engines"]]
    assert dry_run["assumed"] == []
    interface = "eth0" if pool.isolated else "lo"
    assert (
        plans["n3"]["env"].items()
        >= {"PCCL_SOCKET_IFNAME": f"={interface}", "NCCL_IB_DISABLE": "0", "CUDA_VISIBLE_DEVICES": "0,1"}.items()
    )
    assert (
        plans["n2"]["engines"][0]["env"].items()
        >= {"HCCL_SOCKET_IFNAME": f"={interface}", "ASCEND_RT_VISIBLE_DEVICES": "0"}.items()
    )


def test_every_nodes_faults_come_at_once(pool, check, accelerators, tmp_path):
    cards.install_tool(
        pool.home("n2") / "bin", "npu-smi", {"info": cards.npu_table(3, "910B2", used=30000, health={1: "Critical"})}
    )
    cards.install_tool(
        pool.home("n3") / "bin", "npu-smi", {"*": "dcmi module initialize failed. ret is -8005"}, status=187
    )
    cards.install_packages(tmp_path / "other", torch_npu="2.9.0")
    accelerators[0] |= {
        "family": "cuda",
        "card": "H200",
        "host_memory_gib": 100_000,
        "interface": "bond9",
        "work_dir": "/dev/null/x",
    }
    accelerators[2] |= {"env": {"PYTHONPATH": str(tmp_path / "other")}}

    problems, _ = check(accelerators, status=1)

    expected = {
        "n1": [
            "It has PPU-ZW810E",
            "family: ppu",
            "98304 MiB",
            "host memory",
            "no interface bond9",
            "cannot be written",
        ],
        "n2": [
            "It has 3 cards",
            "It has 910B2",
            "Card 1 is unhealthy: Critical",
            "0 (30000 MiB), 1 (30000 MiB) is busy",
        ],
        "n3": ["ret is -8005", "no vllm-ascend", "Its torch-npu is 2.9.0, and that of n2 in the same island is 2.10.0"],
    }
    assert [(name, text) for name, texts in expected.items() for text in texts if text not in problems[name]] == []


def test_a_card_port_that_is_down_and_a_tls_switch_that_differs(pool, check, neighbours):
    cards.install_tool(
        pool.home("n2") / "bin",
        "hccn_tool",
        {'"-i 5 -link"*': "link status: DOWN", '"-i 4 -tls"*': "tls switch[1]", **HEALTHY_PORT},
    )
    problems, _ = check(neighbours, status=1)
    assert "link of card 1 is not up" in problems["n2"]
    assert "TLS switch of card 0" in problems["n2"]
    assert not problems["n1"]


def test_nodes_of_one_island_that_cannot_meet(isolated_pool, check):
    problems, _ = check(
        [{"ssh": "n2", "role": "trainer"}, {"ssh": "n3", "role": "trainer"}, {"ssh": "n1", "role": "sampler"}], status=1
    )
    assert "cannot reach the rendezvous port 10.77.0.12:29500 on n2" in problems["n3"]


def test_a_file_store_that_the_nodes_do_not_share(isolated_pool, check):
    problems, _ = check(PAIR, status=1, store=f"file://{isolated_pool.home('head')}")
    assert all("does not share the store" in problem for problem in problems.values())


def test_a_node_uses_its_own_endpoint(check):
    problems, _ = check(
        [PAIR[0], {**PAIR[1], "store": {"endpoint": f"http://127.0.0.1:{servers.free_port()}"}}], status=1
    )
    assert "does not answer" in problems["n2"]
    assert not problems["n1"]


@pytest.mark.long
def test_deep_runs_an_all_reduce_between_nodes(check):
    _, reply = check(
        [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "trainer"}, {"ssh": "n3", "role": "sampler"}], "--deep"
    )
    assert reply["all_reduce_gb_per_s"]["trainer"] > 0
    assert reply["all_reduce_gb_per_s"]["n3"] == 0


def fetch_wheels(requirements, folder):
    """The pool has no way out, so the wheels are fetched from here, as a wheelhouse's owner would."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", *requirements]
    subprocess.run([*download, "--dest", folder], check=True)
    return str(folder)


def empty_site_packages(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    return site


def test_a_package_that_a_node_lacks_is_shipped_from_the_wheelhouse_to_a_private_folder(pool, check, tmp_path):
    site = empty_site_packages(tmp_path / "image")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("pydantic", "__editable__", "yeto")):
            (site / entry.name).symlink_to(entry)
    before = sorted(site.iterdir())
    nodes = [PAIR[0], {**PAIR[1], "python": str(tmp_path / "image/bin/python")}]
    (tmp_path / "empty").mkdir()
    problems, _ = check(nodes, status=1, wheelhouse="empty")
    assert "It lacks pydantic" in problems["n2"]
    assert "has no wheel of it" in problems["n2"]

    check(nodes, wheelhouse=fetch_wheels(["pydantic"], tmp_path / "wheels"))

    assert sorted(site.iterdir()) == before
    assert list(pool.home("n2").glob(".yeto/shipped/packages-*/pydantic_core"))


@pytest.mark.long
def test_a_bare_python_gets_its_light_dependencies_in_a_private_folder(pool, check, tmp_path):
    site = empty_site_packages(tmp_path / "bare")
    cards.install_packages(site, torch="2.10.0", transformers="5.19.0")
    before = sorted(site.iterdir())
    nodes = [PAIR[0], {**PAIR[1], "python": str(tmp_path / "bare/bin/python")}]

    check(nodes, wheelhouse=fetch_wheels(NODE_REQUIREMENTS, tmp_path / "wheels"))

    assert sorted(site.iterdir()) == before
    assert list(pool.home("n2").glob(".yeto/shipped/packages-*/boto3"))


def test_discover_writes_an_inventory_that_passes_unchanged(pool, accelerators, tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text(f"Include {pool.ssh_config}\n")
    user = {"prefix": pool.inside("head"), "env": {"HOME": str(tmp_path)}}
    cards.install_tool(pool.home("n3") / "bin", "npu-smi", {"info": cards.npu_table(2, "Ascend990X")})

    yeto(
        "nodes",
        "discover",
        "n1",
        "n2",
        "n3",
        "--python",
        sys.executable,
        "--setup",
        tmp_path / "setup.sh",
        "-o",
        tmp_path / "found.yaml",
        **user,
    )

    found = [
        (node["family"], node["card"], node["cards"], node["role"])
        for node in yaml.safe_load((tmp_path / "found.yaml").read_text())["nodes"]
    ]
    assert found == [("ppu", "810E", 2, "trainer"), ("npu", "910B3", 2, "sampler"), ("npu", "Ascend990X", 2, "sampler")]
    assert yeto("nodes", "check", "--node-inventory", tmp_path / "found.yaml", **user).stdout.count(" ok") == 3


def test_links_in_state_init_or_without_their_tool_only_warn(pool, check, neighbours):
    replies = {**HEALTHY_PORT, "*-net_health*": "net health status: Init"}
    cards.install_tool(pool.home("n1") / "bin", "hccn_tool", replies)
    (pool.home("n2") / "bin/hccn_tool").unlink()
    warnings = {node["name"]: " ".join(node["warnings"]) for node in check(neighbours)[1]["nodes"]}
    assert "in the state Init" in warnings["n1"]
    assert "are not checked" in warnings["n2"]


@pytest.mark.long
def test_a_firewall_that_opens_only_the_rendezvous_port_is_found(isolated_pool, check):
    """A routing rule stands for the firewall: n1 cannot reach the ports that n2's kernel picks."""
    island = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "trainer"}, {"ssh": "n3", "role": "sampler"}]
    rules = [*isolated_pool.inside("n1"), servers.program("ip"), "rule"]
    rule = ["to", "10.77.0.12", "ipproto", "tcp", "dport", "32768-65534", "prohibit"]
    subprocess.run([*rules, "add", *rule], check=True)
    try:
        problems, _ = check(island, status=1)
    finally:
        subprocess.run([*rules, "del", *rule], check=True)
    assert "would hang" in problems["n1"]
    assert "firewall-cmd --zone=trusted --add-source=10.77.0.11" in problems["n1"]
