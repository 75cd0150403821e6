"""Runs yeto as a user would, and watches the memory of everything that it starts."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
YETO = [sys.executable, "-m", "yeto"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_LIMIT = 15e9
RANDOM_REWARD = "import random\n\ndef score(**_):\n    return random.random()\n"
"""No group can be skipped."""
COMMANDS = {
    "rank": ["-u", "-m", "yeto.trainer"],
    "torchrun": ["-m", "torch.distributed.run"],
    "engine": ["-m", "yeto.engine"],
    "sampler": ["-m", "yeto.sampler"],
    "agent": ["-m", "yeto.agent"],
    "supervisor": ["-m", "yeto.agent.supervisor"],
}


def run_processes(marker: str) -> list[psutil.Process]:
    """The living processes of the runs whose folder's path holds `marker`."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if marker in process.environ().get("YETO_RUN_FOLDER", "\0"):
                found.append(process)
    return found


def running(marker: str, kind: str) -> list[psutil.Process]:
    """Those of one kind, without a trainer that only stands by."""
    command = COMMANDS[kind]
    found = []
    for process in run_processes(marker):
        with contextlib.suppress(psutil.Error):
            is_standby = Path(process.cwd()).name.startswith("standby-")
            if process.cmdline()[1 : 1 + len(command)] == command and not is_standby:
                found.append(process)
    return found


def _resident(processes: Sequence[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


@dataclass(frozen=True)
class Outcome:
    metrics: list[dict[str, Any]]
    seconds: float
    peak_gib: float
    trainer_gib: dict[int, float]
    """The trainer's largest resident size during each step."""
    reached: dict[int, float]
    """The seconds from the command's start to each step's end."""

    def column(self, name: str) -> list[Any]:
        return [record[name] for record in self.metrics]


def launch(
    inventory: Path,
    settings: Mapping[str, object],
    *options: str,
    prefix: Sequence[str] = (),
    after_step: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """`options` go to every command, and `prefix` before it."""
    name = f"bench-{os.urandom(4).hex()}"
    where = ["--node-inventory", str(inventory), *options]
    overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    started = time.monotonic()
    peak = 0
    launcher = psutil.Popen(
        [*prefix, *YETO, "rl", "launch", "--run", name, *where, *overrides], stdout=subprocess.PIPE, text=True
    )
    reached = {0: 0.0}
    trainer_gib = dict[int, float]()

    def note_steps() -> None:
        for line in launcher.stdout:
            print(line, end="", file=sys.stderr)
            found = re.match(r"step (\d+)/", line)
            if found:
                reached[int(found[1])] = time.monotonic() - started
                after_step(int(found[1]))

    reader = threading.Thread(target=note_steps)
    reader.start()
    try:
        while launcher.poll() is None:
            processes = run_processes(name)
            step = max(reached) + 1
            peak = max(peak, _resident([launcher, *processes]))
            trainer_gib[step] = max(trainer_gib.get(step, 0), _resident(running(name, "rank")) / 2**30)
            if peak > MEMORY_LIMIT:
                raise SystemExit(f"The run passed {MEMORY_LIMIT / 1e9:.0f} GB, and was stopped.")
            time.sleep(1)
    finally:
        if launcher.poll() is None:
            subprocess.run([*prefix, *YETO, "rl", "stop", name, "--now", *where], check=False)
    seconds = time.monotonic() - started
    reader.join()
    if launcher.returncode:
        raise SystemExit(f"The run {name} failed.")
    metrics = subprocess.run([*prefix, *YETO, "rl", "metrics", name, *where, "--json"], check=True, capture_output=True)
    return Outcome(json.loads(metrics.stdout), seconds, peak / 2**30, trainer_gib, reached)


def timed(command: Sequence[object], env: Mapping[str, str] | None = None) -> tuple[float, float]:
    """The seconds that a command takes, and its peak resident memory in MB."""
    # A child starts out with its parent's peak, so a small process stands between.
    measure = "import os, sys; _, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    measure += "print(); print(usage.ru_maxrss); sys.exit(bool(status))"
    started = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", measure, *map(str, command)], env=os.environ | (env or {})
    )
    return time.perf_counter() - started, int(output.split()[-1]) * 1024 / 1e6


def report(name: str, **figures: object) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"measure": name, **rounded}), flush=True)
