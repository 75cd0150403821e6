"""Faults on the test pool. Each drill must end in a finished run and a clean audit. It needs root."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import datetime, timedelta
from pathlib import Path

from tests.support import cards, models
from tests.support.cli import yeto
from tests.support.fleets import FAKE_VLLM
from tools import servers
from tools.drill_site import PAIR, Site, Status
from tools.pool import WITHOUT_NAMESPACES, running_pool
from tools.runs import ROOT, report
from yeto.processes import kill_all

WIDE = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "trainer"}, {"ssh": "n3", "role": "sampler"}]
WITH_SPARE = [WIDE[0], WIDE[1] | {"spare": True}, WIDE[2]]


def _restarts(status: Status) -> list[int]:
    return [island["restarts"] for island in status["islands"]]


def _trains_on(status: Status) -> list[str]:
    return status["islands"][0]["nodes"]


def killed_processes(site: Site) -> None:
    site.start()
    victims = [("sampler", "n2", [0, 1]), ("rank", "n1", [1, 1]), ("torchrun", "n1", [2, 1]), ("agent", "n2", [2, 2])]
    for kind, node, expected in victims:
        site.process(kind, node).kill()
        site.recovered(lambda status, expected=expected: _restarts(status) == expected)


def stopped_process(site: Site) -> None:
    site.start()
    site.process("sampler", "n2").suspend()
    assert "is stopped" in site.recovered(lambda status: _restarts(status) == [0, 1])["last_fault"]["what"]


def killed_supervisor(site: Site) -> None:
    """Its orphans are cleared by the next launch."""
    site.start(faults={"silence_s": 8})
    kill_all([site.process("supervisor", "n1"), site.process("agent", "n1")])
    orphans = site.processes("n1")
    site.until(lambda status: "n1" in status["excluded"])
    site.launch()
    assert orphans and not set(orphans) & set(site.processes("n1"))


def node_dies_and_returns(site: Site) -> None:
    site.start(WITH_SPARE)
    with site.pool.switched("n1-eth0"):
        kill_all(site.processes("n1"))
        site.recovered(lambda status: _trains_on(status) == ["n2"])
    site.launch()
    assert not site.ask("status")["excluded"] and site.process("agent", "n1")


def partition(site: Site) -> None:
    """The old trainer lives on unheard, and wakes beside its successor."""
    site.start(WITH_SPARE)
    old = site.process("rank", "n1")
    with site.pool.switched("n1-eth0"):
        site.recovered(lambda status: _trains_on(status) == ["n2"])
        assert old.is_running()
    old.wait(90)


def trainer_link_down(site: Site) -> None:
    """The trainer's two nodes reach the store, and not each other."""
    site.start(WIDE)
    with site.pool.switched(
        "n1-eth0", "n2-eth0", to="type bridge_slave isolated on", back="type bridge_slave isolated off"
    ):
        assert "made no progress" in site.until(lambda status: status["last_fault"])["last_fault"]["what"]


def shrinking(site: Site) -> None:
    site.start(WIDE, faults={"silence_s": 8, "shrink": True})
    kill_all(site.processes("n1"))
    site.recovered(lambda status: _trains_on(status) == ["n2"])


def hybrid_survivors(site: Site) -> None:
    """Each node holds a whole copy, in two shards."""
    site.start(
        [node | {"cards": 2} for node in WIDE[:2]] + WIDE[2:], trainer={"shard_ranks": 2}, checkpoint={"every": 10}
    )
    site.until(lambda status: status["step"] > 11)
    sampler = site.process("sampler", "n3")
    sampler.suspend()
    time.sleep(6)
    step = site.ask("status")["step"]
    site.process("rank", "n2").kill()
    sampler.resume()
    site.recovered(lambda status: _restarts(status)[0])
    assert f"restored checkpoint {step}" in site.logs()


def store_away(site: Site) -> None:
    site.start()
    with site.pool.switched("br0"):
        time.sleep(60)
    assert _restarts(site.recovered(lambda status: status["state"] == "running")) == [0, 0]


def full_disk(site: Site) -> None:
    """The trainer's disk stays full until the run has moved."""
    disk = f"{site.folder}/disk"
    site.on_node("n1", "mount", "--mkdir", "-t", "tmpfs", "-o", "size=8g", "tmpfs", disk)
    site.start([PAIR[0] | {"work_dir": disk}, *WITH_SPARE[1:]])
    fill = 'mount -o remount,size=$(($(df --output=used "$0" | tail -1) + 256))k "$0"; '
    site.on_node(
        "n1", "sh", "-c", fill + 'for _ in $(seq 300); do cat /dev/zero >>"$0/fill"; sleep 0.02; done 2>&-', disk
    )
    site.recovered(lambda status: _trains_on(status) == ["n2"])
    assert all("disk is full" in each["why"] for each in site.ask("audit")["recoveries"])


def kill_during_checkpoint(site: Site) -> None:
    site.start()
    name = site.kill_amid("checkpoints", "CHECKPOINT.json")
    site.recovered(lambda status: _restarts(status) == [1, 0])
    assert f"restored checkpoint {int(name.partition('-')[0]) - 4}" in site.logs()


def kill_during_release(site: Site) -> None:
    site.start()
    site.kill_amid("policy-releases-w8a8", "RELEASE.json")
    site.recovered(lambda status: _restarts(status) == [1, 0])


def critical_card(site: Site) -> None:
    """The card, its tool and its engine are stand-ins."""
    tools = site.pool.home("n3") / "bin"
    vllm = site.folder / "vllm"
    cards.install_packages(site.folder / "vendor", torch_npu="2.10.0", vllm="0.30.0", vllm_ascend="0.30.0")
    cards.install_tool(tools, "npu-smi", {"info": cards.npu_table(1)})
    vllm.write_text(f'#!/bin/sh\nexec {sys.executable} {FAKE_VLLM} "$@"\n')
    vllm.chmod(0o755)
    (site.folder / "orders.json").write_text('{"token": 5}')
    ascend = {"ssh": "n3", "role": "sampler", "family": "npu", "card": "910B3", "cards": 1, "format": "bf16"}
    ascend["engine"] = {"executable": str(vllm), "env": {"FAKE_VLLM": str(site.folder / "orders.json")}}
    site.start(
        [*PAIR, ascend | {"env": {"PYTHONPATH": f"{site.folder}/vendor"}}], release={"probe_tolerance": 99}, steps=100
    )
    cards.install_tool(tools, "npu-smi", {"info": cards.npu_table(1, health={0: "Critical"})})
    site.until(lambda status: "Critical" in status["excluded"].get("n3", "") and not status["islands"][2]["pids"])
    cards.install_tool(tools, "npu-smi", {"info": cards.npu_table(1)})
    site.until(lambda status: not status["excluded"] and status["islands"][2]["state"] == "running")


def clock_jump(site: Site) -> None:
    """By ten minutes, ahead and then behind. S3 itself refuses a clock that is fifteen minutes off."""
    shift = site.folder / "shift"
    library = site.folder / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/shifted_clock.c"], check=True)
    site.start([PAIR[0] | {"env": {"LD_PRELOAD": str(library), "CLOCK_SHIFT": str(shift)}}, PAIR[1]], steps=80)
    for seconds in (600, -600):
        shift.write_text(str(seconds))
        time.sleep(9)  # longer than a node may be silent
        assert site.recovered(lambda status: status["state"] == "running")["last_fault"] is None
    stamps = [datetime.strptime(each, "%H:%M:%S") for each in re.findall(r"(\S+) step \d+:", site.logs())]
    assert max(stamps) - min(stamps) > timedelta(minutes=19), "the trainer's clock did not jump"


DRILLS = {
    drill.__name__: drill
    for drill in (
        killed_processes,
        stopped_process,
        killed_supervisor,
        node_dies_and_returns,
        partition,
        trainer_link_down,
        shrinking,
        hybrid_survivors,
        store_away,
        full_disk,
        kill_during_checkpoint,
        kill_during_release,
        critical_card,
        clock_jump,
    )
}


def _passes(name: str, site: Site) -> bool:
    try:
        DRILLS[name](site)
        recoveries = [(each["action"], round(each["seconds_lost"] or 0)) for each in site.finish()]
    except Exception:
        traceback.print_exc()
        with contextlib.suppress(Exception):
            print(site.logs()[-4000:], site.ask("status"), sep="\n", file=sys.stderr)
            yeto("rl", "stop", site.run, "--now", "--node-inventory", site.inventory, prefix=site.head)
        report(name, passed=False)
        return False
    report(name, passed=True, seconds_lost=recoveries)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(DRILLS), default=list(DRILLS))
    names = parser.parse_args().only
    results = []
    with tempfile.TemporaryDirectory() as scratch, running_pool() as pool:
        if not pool.isolated:
            raise SystemExit(WITHOUT_NAMESPACES)
        os.environ.update(servers.KEYS | {"AWS_EC2_METADATA_DISABLED": "true", "XDG_STATE_HOME": scratch})
        model = models.save_tiny("llama", Path(scratch, "model"))
        for name in names:
            folder = Path(scratch, name)
            folder.mkdir()
            results.append(_passes(name, Site(pool, folder, model)))
    raise SystemExit(0 if all(results) else "A drill failed.")


if __name__ == "__main__":
    main()
