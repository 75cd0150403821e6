"""Runs yeto as a user would, and watches the memory of everything that it starts."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
YETO = [sys.executable, "-m", "yeto"]
MEMORY_LIMIT = 15e9


def run_processes(marker: str) -> list[psutil.Process]:
    """The living processes of the runs whose folder's path holds `marker`."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if marker in process.environ().get("YETO_RUN_FOLDER", "\0"):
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

    def column(self, name: str) -> list[Any]:
        return [record[name] for record in self.metrics]


def launch(inventory: Path, settings: Mapping[str, object], *options: str, prefix: Sequence[str] = ()) -> Outcome:
    """`options` go to every command, and `prefix` before it."""
    name = f"bench-{os.urandom(4).hex()}"
    where = ["--node-inventory", str(inventory), *options]
    overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    started, peak = time.monotonic(), 0
    launcher = psutil.Popen([*prefix, *YETO, "rl", "launch", "--run", name, *where, *overrides], stdout=sys.stderr)
    try:
        while launcher.poll() is None:
            peak = max(peak, _resident([launcher, *run_processes(name)]))
            if peak > MEMORY_LIMIT:
                raise SystemExit(f"The run passed {MEMORY_LIMIT / 1e9:.0f} GB, and was stopped.")
            time.sleep(0.5)
    finally:
        if launcher.poll() is None:
            subprocess.run([*prefix, *YETO, "rl", "stop", name, *where], check=False)
    seconds = time.monotonic() - started
    if launcher.returncode:
        raise SystemExit(f"The run {name} failed.")
    metrics = subprocess.run([*prefix, *YETO, "rl", "metrics", name, *where, "--json"], check=True, capture_output=True)
    return Outcome(json.loads(metrics.stdout), seconds, peak / 2**30)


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
