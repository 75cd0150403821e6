"""A run of a tiny model on the test pool, and the ways to harm it."""

import contextlib
import os
import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tests.support.cli import assert_nothing_left, write_job, yeto, yeto_json
from tools.pool import Pool
from tools.runs import run_processes, running
from tools.servers import BUCKET, wait_until

PROMPTS = 3
PAIR = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "sampler"}]
SLOW_REWARD = "import random, time\n\ndef score(**_):\n    time.sleep(0.15)\n    return random.random()\n"
"""It keeps the run going for long enough to be harmed."""
Status = dict[str, Any]


class Site:
    def __init__(self, pool: Pool, folder: Path, model: Path) -> None:
        self.pool = pool
        self.folder = folder
        self.model = model
        self.run = f"drill-{os.urandom(3).hex()}"
        self.inventory = folder / "nodes.yaml"
        self.head = pool.inside("head")

    def start(self, nodes: list[dict[str, Any]] = PAIR, steps: int = 40, **changes: object) -> Status:
        settings = {"steps": steps, "checkpoint": {"every": 4}, "faults": {"hang_s": 20, "silence_s": 8}}
        write_job(self.folder, self.model, **settings | {"optimizer": {"lr": 1e-3}} | changes)
        (self.folder / "reward.py").write_text(SLOW_REWARD)
        self.pool.write_inventory(self.inventory, nodes)
        self.launch()
        return self.until(lambda status: status["checkpoint"])

    def launch(self) -> None:
        yeto("rl", "launch", "--node-inventory", self.inventory, "--run", self.run, "--detach", prefix=self.head)

    def ask(self, command: str) -> Any:
        return yeto_json("rl", command, self.run, "--node-inventory", self.inventory, prefix=self.head)

    def until(self, condition: Callable[[Status], object]) -> Status:
        def look() -> object:
            status = self.ask("status")
            met = condition(status)
            assert met or status["state"] not in ("failed", "finished"), f"{status['state']}: {status['reason']}"
            return met and status

        return wait_until(look, "the run to get there", seconds=180, pause=1.5)

    def recovered(self, condition: Callable[[Status], object]) -> Status:
        """Once `condition` holds, and new steps have followed."""
        step = self.until(condition)["step"]
        return self.until(lambda status: status["step"] > step + 1)

    def logs(self) -> str:
        return "\n".join(line["text"] for line in self.ask("logs"))

    def finish(self) -> list[dict[str, Any]]:
        """The run's recoveries, once it has finished with a clean audit and left nothing."""
        steps = self.until(lambda status: status["state"] == "finished")["steps"]
        assert_nothing_left(self.run)
        audit = self.ask("audit")
        assert audit["ok"] and audit["trained"] == steps * PROMPTS and len(self.ask("metrics")) == steps, audit
        return audit["recoveries"]

    def process(self, kind: str, node: str) -> psutil.Process:
        return next(each for each in running(self.run, kind) if self._is_on(each, node))

    def processes(self, node: str) -> list[psutil.Process]:
        return [each for each in run_processes(self.run) if self._is_on(each, node)]

    def _is_on(self, process: psutil.Process, node: str) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{process.pid}/ns/net").stat().st_ino == self.pool.namespace(node).stat().st_ino
        return False

    def on_node(self, node: str, *command: str) -> str:
        ssh = [*self.head, "ssh", "-F", self.pool.ssh_config, node, shlex.join(command)]
        return subprocess.check_output(ssh, text=True)

    @property
    def keys(self) -> Path:
        """The run's folder in the bucket, as MinIO keeps it."""
        return next((self.pool.folder / "minio/data" / BUCKET).glob(f"*/runs/{self.run}"))

    def kill_amid(self, folder: str, last_key: str) -> str:
        """Kill the trainer's rank while the newest of the folder's entries has data, and not yet its last key."""
        rank = self.process("rank", "n1")

        def unfinished() -> str | None:
            newest = max((self.keys / folder).glob("0*"))
            return None if (newest / last_key).exists() else newest.name

        def caught() -> str | None:
            if not unfinished():
                return None
            rank.suspend()
            time.sleep(0.3)  # for a request that is on its way
            return unfinished() or rank.resume()

        name = wait_until(caught, f"a half-written entry of {folder}", seconds=60, pause=0.001)
        rank.kill()
        return name
