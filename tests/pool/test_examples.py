"""The two largest examples, as their files have them: the preflight on stand-in nodes, and the documented plan."""

import asyncio
import os
import re
import shlex
import sys

import pytest

from tests.support import cards
from tests.support.cli import yeto_json
from tests.support.models import has_adapters
from tools.runs import ROOT
from yeto.api.job_files import load_inventory_and_job
from yeto.plan.placement import plan_islands
from yeto.plan.samplers.engines import sampler_plan
from yeto.pool.preflight.megatron_versions import check_megatron
from yeto.pool.preflight.stages import Preflight
from yeto.pool.remote import Remote
from yeto.pool.scripts import RUN_STDIN
from yeto.pool.transports.local import LocalTransport, run_process
from yeto.quant.files.checkpoint import read_config

pytestmark = pytest.mark.long
EXAMPLES = {
    "glm-5.3-flash": ROOT / "inventories/ppu-ascend.yaml",
    "qwen3-235b-ascend": ROOT / "examples/qwen3-235b-ascend/nodes.yaml",
}
DEFAULT_LOCKED_BYTES = 64 << 10
"""Of Docker's service, and of many logins."""
HEALTHY_PORT = {"*-link*": "link status: UP", "*-net_health*": "net health status: Success", "*-tls*": "tls switch[0]"}
# As MindSpeed's guide installs them: a plain clone, and `pip install -e` of a bare setup.py.
MINDSPEED_FILES = {
    "megatron/core/package_info.py": "MAJOR = 0\nMINOR = 16\nPATCH = 1\n",
    "mindspeed.egg-info/PKG-INFO": "Name: mindspeed\nVersion: 0.16.0\n",
}


def install_software(folder, node):
    """Returns the variables of a shell on the node."""
    tools = folder / "bin"
    tools.mkdir(parents=True)
    site = folder / "site"
    if node.family == "ppu":
        rows = cards.query_rows(node.cards, "PPU-ZW810E", 98304)
        errors = "\n".join(f"{card}, 0" for card in range(node.cards))
        cards.install_tool(tools, "ppu-smi", {"*memory.total*": rows, "*ecc*": errors})
        cards.install_packages(site, torch="2.6.0")
    else:
        name = "Ascend910_9392" if node.card == "910C" else node.card
        cards.install_tool(tools, "npu-smi", {"info": cards.npu_table(node.cards, name)})
        cards.install_tool(tools, "hccn_tool", HEALTHY_PORT)
        cards.install_packages(site, torch="2.13.0", torch_npu="2.13.0")
    if node.role == "sampler":
        version = node.image.partition(":")[2] if node.image else "0.35"
        cards.install_packages(site, vllm=f"{version}.0", vllm_ascend=f"{version}.0rc1")
    elif node.family == "npu":
        for name, text in MINDSPEED_FILES.items():
            (site / name).parent.mkdir(parents=True)
            (site / name).write_text(text)

    programs = {tools / "docker": f"{ROOT}/tests/support/fake_docker.py", tools / "python3": ""}
    if node.python:
        programs[folder / node.python.lstrip("/")] = ""
    for path, script in programs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nexec {sys.executable} -S {script} "$@"\n')
        path.chmod(0o755)
    for name in ("docker", "models", "checkpoints"):
        (folder / name).mkdir()
    variables = {"HOME": folder, "PYTHONPATH": site, "FAKE_DOCKER": folder / "docker"}
    return {"PATH": f"{tools}:{os.defpath}"} | {name: str(path) for name, path in variables.items()}


class Machine(LocalTransport):
    """Runs a node's scripts here, with its absolute paths under a folder of its own."""

    def __init__(self, folder, node):
        self._folder = folder
        self._variables = install_software(folder, node)

    async def run(self, node, script):
        shell, separator, request = script.rpartition(b"\0")
        moved = re.sub(rb"(?<=[ =])/(opt|data|models|checkpoints)\b", bytes(self._folder) + rb"/\1", shell)
        return await run_process(RUN_STDIN, moved + separator + request, self._variables)


class StandIn(Remote):
    """What this machine cannot have is put into the inspection's reply. Every address is loopback."""

    async def call(self, name, arguments, **options):
        reply = await super().call(name, arguments, **options)
        if name != "inspect":
            return reply
        is_unlimited = b"--ulimit memlock=-1" in self.call_input(name, arguments)
        return reply | {
            "memory_bytes": int(self.node.host_memory_gib) << 30,
            "interfaces": {"bond0": "127.0.0.1"},
            "locked_bytes": -1 if is_unlimited else DEFAULT_LOCKED_BYTES,
        }


@pytest.fixture(scope="module", params=EXAMPLES)
def checked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    job_file = ROOT / "examples" / request.param / "job.yaml"
    inventory, job = load_inventory_and_job(EXAMPLES[request.param], job_file, [])
    remotes = {node.name: StandIn(node, Machine(folder / node.name, node)) for node in inventory.nodes}
    preflight = Preflight(inventory, remotes, None, print)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))  # or a later plan would take the stand-ins' versions
        asyncio.run(preflight.inspect())
    if job.trainer.backend == "megatron":
        check_megatron([preflight.reports[member.node.name] for member in inventory.trainer.members])
    [config_file] = job_file.parent.glob("*/config.json")
    return preflight, job, read_config(config_file.parent)


def test_the_largest_examples_pass_their_preflight_with_the_vendors_defaults(checked):
    preflight, _, _ = checked
    assert {name: report.problems for name, report in preflight.reports.items() if report.problems} == {}


def test_their_own_versions_replay_routing(checked):
    preflight, job, config = checked
    island = preflight.inventory.samplers[0]
    format = plan_islands(preflight.inventory, config)[1].format
    assert sampler_plan(island, island.members[0], preflight.facts, format, job, config).abilities.reports_routes


def documented_plan(path):
    return shlex.split(re.search(r"yeto (rl plan --node-inventory .*)", (ROOT / path).read_text())[1])


def test_the_manual_has_the_examples_command():
    assert documented_plan("docs/large-models.md") == documented_plan("examples/glm-5.3-flash/job.yaml")


@pytest.mark.skipif(not has_adapters(), reason="the lowest versions neither know GLM nor rehearse")
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_documented_plan_works_as_typed(example, monkeypatch):
    monkeypatch.chdir(ROOT)
    plan = yeto_json(*documented_plan(f"examples/{example}/job.yaml"))
    assert plan["fits"]
    assert plan["rehearsal"]["peak_gib"] > 0
    assert "W4A8 experts" in plan["samplers"][0]["restarts"]
    assert plan["samplers"][0]["pause_s"] > 120
