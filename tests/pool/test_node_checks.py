"""What the preflight makes of a node's limits, logins and card tools. The inspection is this machine's, changed."""

import json
import os
import subprocess

import pytest

from tests.support import cards
from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tools import pool as pools
from yeto.agent.cards import find_fault
from yeto.config.nodes import Node
from yeto.exchange.nodes.assignment import CardWatch
from yeto.hardware.catalog import Catalog
from yeto.hardware.failures import diagnose
from yeto.pool.preflight.inspection import inspect_node
from yeto.pool.preflight.megatron_versions import check_megatron
from yeto.pool.preflight.node_checks import NodeReport, check_node
from yeto.pool.remote import Remote

H20 = {"family": "cuda", "card": "H20", "cards": 2}
H20_ROWS = {"*memory.total*": cards.query_rows(2, "NVIDIA H20", 97871)}


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return tmp_path / "bin"


def check_trainer(folder, trainer, *options, status=0, prefix=()):
    inventory = write_local_inventory(folder, trainer=trainer)
    return yeto_json("nodes", "check", "--node-inventory", inventory, *options, status=status, prefix=prefix)["nodes"][
        0
    ]


async def problems_with(folder, seen=None, **settings):
    usual = {"name": "n", "role": "trainer", "family": "cpu", "cards": 1, "host_memory_gib": 1, "work_dir": str(folder)}
    info = await inspect_node(Remote(Node(ssh="local", **usual), None), [])
    report = NodeReport(Node(ssh="far", **usual | settings), info=info.model_copy(update=seen or {}))
    check_node(report, Catalog([]))
    return " ".join(report.problems)


async def test_a_user_whose_processes_would_go_at_logout_is_told_to_linger(tmp_path, tools):
    cards.install_tool(tools, "id", {"-u": "1000", "-un": "ops"})
    cards.install_tool(tools, "busctl", {"*": "b true\nb false"})
    cards.install_tool(tools, "loginctl", {"*": "Linger=no"})
    assert "Run there: loginctl enable-linger ops [linger]" in await problems_with(tmp_path)
    assert not await problems_with(tmp_path, runtime="docker", image="i")
    cards.install_tool(tools, "busctl", {"*": "b false\nb false"})
    assert not await problems_with(tmp_path)
    assert "enable-linger" in await problems_with(tmp_path, runtime="podman", image="i")
    cards.install_tool(tools, "loginctl", {"*": "Linger=yes"})
    assert not await problems_with(tmp_path, runtime="podman", image="i")


async def test_a_python_that_cannot_start_threads_names_the_remedy(tmp_path):
    assert "seccomp=unconfined" in await problems_with(tmp_path, {"can_start_threads": False})
    assert "seccomp=unconfined" in diagnose("RuntimeError: can't start new thread").remedy


def test_soft_limits_are_raised_and_a_hard_one_that_stops_rdma_is_refused(tmp_path):
    node = Node(name="n", ssh="local", role="sampler", family="cpu", cards=1, host_memory_gib=1)
    query = Remote(node, None).call_input("run", {"commands": [["bash", "-c", "ulimit -Sn -Sl"]], "seconds": 9})
    low = 'ulimit -Sn 64; ulimit -Hn 900; ulimit -Sl 8; ulimit -Hl 64; IFS= read -r -d "" script && eval "$script"'
    reply = subprocess.run(["bash", "-c", low], input=query, capture_output=True, check=True).stdout
    limits = json.loads(reply.rpartition(b">>>")[2])[0]["output"].splitlines()
    assert [line.split()[-1] for line in limits] == ["900", "64"]

    prefix = ["bash", "-c", 'ulimit -l 64; exec "$@"', "bash"]
    if os.getuid() == 0:
        prefix = ["setpriv", "--bounding-set=-ipc_lock", *prefix]
    [problem] = check_trainer(tmp_path, {"fabric": "roce"}, status=1, prefix=prefix)["problems"]
    assert "only 64 KiB" in problem
    assert "memlock unlimited" in problem


def test_a_card_that_awaits_a_reset_is_refused_unless_that_check_is_skipped(tmp_path, tools):
    cards.install_tool(tools, "nvidia-smi", H20_ROWS | {"*recovery*": "0, 0, No, No, None\n1, 0, No, No, Reset"})
    node = check_trainer(tmp_path, H20, status=1)
    assert node["failed_checks"] == ["health"]
    assert "nvidia-smi --gpu-reset -i 1" in node["problems"][0]
    assert "(skipped: health)" in check_trainer(tmp_path, H20, "--skip-check", "Health")["warnings"][0]
    check_trainer(tmp_path, H20 | {"skip_checks": "health"})
    refusal = yeto("nodes", "check", "--node-inventory", tmp_path / "nodes.yaml", "--skip-check", "helth", status=2)
    assert "health" in refusal.stderr


def test_a_field_that_an_old_driver_lacks_costs_only_that_field(tmp_path, tools):
    replies = {"*index,ecc*total[!,]*": "0, 0\n1, 3", "*index,remapped*": "0, No\n1, No"}
    cards.install_tool(tools, "nvidia-smi", H20_ROWS | replies)
    node = check_trainer(tmp_path, H20, status=1)
    assert "Card 1 is unhealthy" in node["problems"][0]
    assert "does not know gpu_recovery_action" in node["warnings"][0]
    assert "Card 1 is unhealthy" in find_fault(CardWatch(family="cuda", cards=[0, 1], links=False))


def test_an_idle_950_is_not_busy(tmp_path, tools):
    cards.install_packages(tmp_path / "vendor", torch_npu="2.10.0")
    node = {"family": "npu", "card": "Ascend 950DT", "cards": 2, "env": {"PYTHONPATH": str(tmp_path / "vendor")}}
    for used, failed in ((4800, []), (20000, ["busy"])):
        table = cards.npu_table(2, "Ascend950DT", used).replace("65536", "98304")
        cards.install_tool(tools, "npu-smi", {"info": table})
        assert check_trainer(tmp_path, node, status=len(failed))["failed_checks"] == failed


def test_an_agent_passes_a_link_in_state_init_and_a_missing_tool(tools):
    watch = CardWatch(family="npu", cards=[0], links=True)
    cards.install_tool(tools, "npu-smi", {"info": cards.npu_table(1)})
    assert find_fault(watch) is None
    for state, is_faulty in (("Init", False), ("Fault", True)):
        cards.install_tool(tools, "hccn_tool", {"*-link*": "link status: UP", "*": f"net health status: {state}"})
        assert bool(find_fault(watch)) == is_faulty


def test_a_container_that_has_lost_its_cards_is_to_be_made_anew(tools):
    watch = CardWatch(family="cuda", cards=[0], links=False, in_container=True)
    cards.install_tool(tools, "nvidia-smi", H20_ROWS)
    assert find_fault(watch) is None
    cards.install_tool(tools, "nvidia-smi", {"*": "Failed to initialize NVML: Unknown Error"}, status=255)
    assert "makes the container anew" in find_fault(watch)


def test_one_pass_finds_the_faults_of_every_stage_and_leaves_nothing(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"), checkpoint={"store": "/absent/mount"})
    (tmp_path / "reward.py").write_text("import os\n\ndef score(**_):\n    return float(os.environ['JUDGE'])\n")
    samplers = [{"env": {"JUDGE": "1"}, "interface": "bond9"}, {}]
    inventory = write_local_inventory(tmp_path, trainer={"host_memory_gib": 99_999}, samplers=samplers)
    lines = yeto("rl", "launch", "--node-inventory", inventory, status=1).stderr.splitlines()
    found = [(line.partition(":")[0], line.rpartition(" ")[2]) for line in lines if line.endswith("]")]
    assert {name for name, _ in found} >= {"t", "s0"}
    assert ("s0", "[reward]") not in found
    assert sorted(check for _, check in found) == ["[interface]", "[memory]", "[reward]", "[store]"]
    assert not (tmp_path / "work").exists()


def test_a_disk_that_is_too_small_for_the_run_is_refused(tmp_path, tiny):
    if not pools.namespaces_allowed():
        pytest.skip(pools.WITHOUT_NAMESPACES)
    write_job(tmp_path, tiny("llama"))
    (tmp_path / "work").mkdir()
    small = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size=1g tmpfs {tmp_path}/work; exec "$@"', "sh"]
    refusal = yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path), status=1, prefix=small).stderr
    assert "1.0 GiB of free disk" in refusal
    assert "[disk]" in refusal


ASCEND = {"family": "npu", "card": "910C", "cards": 2}
MEGATRON = {"megatron-core": "0.16.1"}


@pytest.mark.parametrize(
    ("node", "packages", "message"),
    [
        (ASCEND, [MEGATRON | {"mindspeed": "0.16.0"}], None),
        (H20, [{"megatron-core": "0.20.0", "transformer-engine": "2.9.0"}], None),
        (H20, [{}], "pip install megatron-core`. [software]"),
        (H20, [{"megatron-core": "0.12.1"}], "needs 0.16 or later"),
        (H20, [MEGATRON], "no transformer-engine"),
        (H20, [MEGATRON, {"megatron-core": "0.17.0"}], "that of n0 in the same island is 0.16.1"),
        (ASCEND, [MEGATRON], "no mindspeed"),
        (ASCEND, [MEGATRON | {"mindspeed": "0.12.1"}], "does not patch its megatron-core 0.16.1"),
    ],
)
async def test_megatrons_versions_are_checked(tmp_path, node, packages, message):
    usual = {"role": "trainer", "host_memory_gib": 1, "work_dir": str(tmp_path)}
    info = await inspect_node(Remote(Node(name="n", ssh="local", family="cpu", cards=1, **usual), None), [])
    assert "megatron-core" in info.packages
    reports = [
        NodeReport(Node(name=f"n{number}", ssh="far", **usual, **node), info=info.model_copy(update={"packages": own}))
        for number, own in enumerate(packages)
    ]
    check_megatron(reports)
    findings = " ".join(reports[-1].problems + reports[-1].warnings)
    assert message in findings if message else not findings


@pytest.mark.parametrize("has_metadata", [True, False])
async def test_megatron_and_mindspeed_are_found_as_mindspeeds_guide_installs_them(tmp_path, has_metadata):
    files = {"Megatron-LM/megatron/core/package_info.py": "MAJOR = 0\nMINOR = 16\nPATCH = 7\nPRE_RELEASE = ''\n"}
    files["MindSpeed/mindspeed/__init__.py"] = ""
    if has_metadata:
        files["MindSpeed/mindspeed.egg-info/PKG-INFO"] = "Metadata-Version: 2.1\nName: mindspeed\nVersion: 0.16.0\n"
    else:
        files["MindSpeed/setup.py"] = "__version__ = '0.16.0'\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {"PYTHONPATH": f"{tmp_path}/Megatron-LM:{tmp_path}/MindSpeed"}
    node = Node(name="n", ssh="local", role="trainer", family="cpu", cards=1, host_memory_gib=1, env=env)
    packages = (await inspect_node(Remote(node, None), [])).packages
    assert (packages["megatron-core"], packages["mindspeed"]) == ("0.16.7", "0.16.0")


async def test_a_containers_limit_on_locked_memory_is_mended_in_its_arguments(tmp_path):
    problems = await problems_with(tmp_path, {"locked_bytes": 65536}, fabric="ib", runtime="docker", image="i")
    assert "Give `container_args` `--ulimit memlock=-1`" in problems


async def test_ascends_compiler_is_set_up_as_the_images_entry_point_would(tmp_path, monkeypatch):
    script = tmp_path / "share/info/ascendnpu-ir/bin/set_env.sh"
    script.parent.mkdir(parents=True)
    script.write_text("export HAS_COMPILER=1\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    node = Node(name="n", ssh="local", role="sampler", host_memory_gib=1, **ASCEND)
    assert "HAS_COMPILER" in (await inspect_node(Remote(node, None), [])).set_variables
