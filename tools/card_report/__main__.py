"""All that one card can show, in under 8 minutes, with no network and no vLLM.

First the parts that check run side by side, and fill the compiler's cache. Then each timed step has the card alone.
"""

import argparse
import json
import os
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from tools.card_report.cases import RUNS, TRANSFORMERS_STEPS, YETO_STEPS
from tools.card_report.parts import Part
from tools.runs import YETO

CHECKS_SHARE = 0.52
"""Of the time. The timed steps get the rest, and whatever the checks leave."""
_FUSED_CASES = ("bf16-fused-glm", "bf16-fused-experts", "fused-on-the-grid", "fused-and-offloaded")
GRADIENT_CASES = {
    **{name: f"^{name}$" for name in _FUSED_CASES},
    "plain": "^fused-experts$|^(?!.*(fused|bf16|megatron))",  # those experts are stored fused
    "bf16-and-megatron": "^(?!.*fused).*(bf16|megatron)",
}
"""Patterns of the cases' names. Each fused case has a process of its own, since it compiles for a minute or more."""


def part(name: str, module: str, *arguments: str) -> Part:
    return Part(name, f"tools.card_report.{module}", arguments)


COMPILED_STEPS = [*YETO_STEPS, *(step for step in TRANSFORMERS_STEPS if step[1] != "plain")]
CHECKS = [
    part("kernels", "kernels"),
    *(part(f"gradients/{name}", "gradient_tests", pattern) for name, pattern in GRADIENT_CASES.items()),
    *(part(f"runs/{name}", "whole_run", name) for name in RUNS),
    *(part(f"rehearsals/{kind}-{format}", "rehearsal", kind, format) for kind, format in YETO_STEPS),
]
WARM_UPS = [part(f"warm-ups/{kind}-{arm}", "timed_step", "warm", kind, arm) for kind, arm in COMPILED_STEPS]
TIMED = [
    part(f"steps/{kind}-{arm}", "timed_step", "time", kind, arm) for kind, arm in (*YETO_STEPS, *TRANSFORMERS_STEPS)
]


def comparisons(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """For each of yeto's timed steps, its figures beside the rehearsal's, the plan's and transformers'."""
    steps = {name.removeprefix("steps/"): found for name, found in parts.items() if found.get("step_s") and found["ok"]}
    compared = {}
    for kind, format in YETO_STEPS:
        name = f"{kind}-{format}"
        if name not in steps:
            continue
        own = steps[name]
        others = [arm for other, arm in TRANSFORMERS_STEPS if other == kind and f"{kind}-{arm}" in steps]
        compared[name] = {
            "mfu": own["mfu"],
            "best_mfu": parts.get(f"rehearsals/{name}", {}).get("best_mfu"),
            "step_s": own["step_s"],
            "planned_step_s": own["plan"]["step_s"],
            "peak_gib": own["peak_gib"],
            "planned_gib": own["plan"]["peak_gib"],
            "times_as_fast_as": {arm: round(steps[f"{kind}-{arm}"]["step_s"] / own["step_s"], 2) for arm in others},
        }
    return compared


class Report:
    """The file is written again after each part, so a report that is cut short keeps what it had."""

    def __init__(self, file: Path, node: dict[str, Any]) -> None:
        self.parts: dict[str, dict[str, Any]] = {}
        self._file = file
        self._node = node
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def failed(self) -> list[str]:
        return sorted(name for name, found in self.parts.items() if not found["ok"])

    def take(self, part: Part, scratch: Path, deadline: float) -> None:
        found = part.run(scratch, deadline)
        with self._lock:
            self.parts[part.name] = found
            print(f"{part.name}: {'ok' if found['ok'] else 'FAILED'} {found.get('error') or ''}", flush=True)
            report = {
                "format_version": 1,
                "node": self._node,
                "seconds": round(time.monotonic() - self._started),
                "failed": self.failed,
                "steps": comparisons(self.parts),
                "parts": dict(sorted(self.parts.items())),
            }
            self._file.write_text(json.dumps(report, indent=1) + "\n")


def discover(scratch: Path) -> dict[str, Any]:
    """Leaves the node's entry, and its card if the catalog lacks it, where the parts find them."""
    command = [*YETO, "nodes", "discover", "local", "--store", f"file://{scratch}/store", "-o", scratch / "nodes.yaml"]
    finished = subprocess.run(command, check=False, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    inventory = yaml.safe_load((scratch / "nodes.yaml").read_text())
    node = inventory.pop("defaults", {}) | inventory.pop("nodes")[0] | {"cards": 1}
    (scratch / "node.json").write_text(json.dumps(node))
    (scratch / "catalog.json").write_text(json.dumps(inventory))
    return node


def run_parts(report: Report, scratch: Path, only: tuple[str, ...], started: float, seconds: float) -> None:
    def submit(pool: ThreadPoolExecutor, parts: list[Part], share: float) -> None:
        for each in parts:
            if each.name.startswith(only):
                pool.submit(report.take, each, scratch, started + share * seconds)

    cores = len(os.sched_getaffinity(0))
    # A warm-up takes about 10 GiB of the card, so only a few run at once.
    with ThreadPoolExecutor(max(1, cores - 2)) as checks, ThreadPoolExecutor(min(4, max(1, cores // 4))) as warm_ups:
        submit(checks, CHECKS, CHECKS_SHARE)
        submit(warm_ups, WARM_UPS, CHECKS_SHARE)
    # While one step has the card, the next two import and plan. A CPU is its own card, so there they must wait.
    with ThreadPoolExecutor(3 if cores >= 8 else 1) as timed:
        submit(timed, TIMED, 1)


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("card-report.json"))
    parser.add_argument("--seconds", type=float, default=460, help="What has not ended by then is stopped.")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="Parts, such as runs or steps/moe.")
    options = parser.parse_args()
    if not any(each.name.startswith(tuple(options.only)) for each in (*CHECKS, *WARM_UPS, *TIMED)):
        parser.error("--only names no part. They begin with kernels, gradients, runs, rehearsals, warm-ups or steps.")

    with tempfile.TemporaryDirectory(prefix="card-report-") as folder:
        scratch = Path(folder)
        os.environ |= {"XDG_STATE_HOME": f"{scratch}/state", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as a run's trainer has it
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{scratch}/inductor")
        report = Report(options.output, discover(scratch))
        run_parts(report, scratch, tuple(options.only), started, options.seconds)
    for operation, verdict in report.parts.get("kernels", {}).get("verdicts", {}).items():
        print(f"kernel for {operation}: {verdict}")
    for step, figures in comparisons(report.parts).items():
        print(step, json.dumps(figures))
    print(f"{len(report.failed)} of {len(report.parts)} parts failed. The report is in {options.output}.")
    return bool(report.failed)


if __name__ == "__main__":
    raise SystemExit(main())
