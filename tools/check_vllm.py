"""The engine tests, and the quick start in BF16 and in W8A8, against a real `vllm` executable on this machine."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tools.runs import ROOT, YETO, launch, report


def quick_start(vllm: Path, format: str, options: argparse.Namespace) -> bool:
    inventory = yaml.safe_load((ROOT / "inventories/local.yaml").read_text()) | {
        "job": str(ROOT / "inventories/job.yaml")
    }
    engine = {"executable": str(vllm), "args": options.args, "reload": options.reload}
    inventory["nodes"][1] |= {"format": format, "engine": engine, **yaml.safe_load(options.node)}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "nodes.yaml")
        path.write_text(yaml.safe_dump(inventory))
        outcome = launch(path, {"steps": options.steps, **dict(each.split("=", 1) for each in options.set)})
        logs, status = (
            subprocess.check_output([*YETO, "rl", *what, "--node-inventory", path], text=True)
            for what in (["logs"], ["status", "--json"])
        )
    rewards = outcome.column("reward/mean")
    gaps = list(map(float, re.findall(r"probe gap ([\d.]+),", logs)))
    print(
        *(line for line in logs.splitlines() if re.search(r"\breload", line) and "INFO" not in line),
        sep="\n",
        file=sys.stderr,
    )
    report(
        format,
        first_reward=rewards[0],
        last_three=statistics.fmean(rewards[-3:]),
        median_kl=statistics.median(outcome.column("rollout_corr/kl")),
        releases_served=len(gaps),
        engine_starts=logs.count("starting the engine on"),
        largest_probe_gap=max(gaps),
        **{key: json.loads(status)["islands"][1][key] for key in ("swap_share", "reload", "proof_failure", "pauses_s")},
        step_s=statistics.median(outcome.column("timing_s/step")),
        seconds=outcome.seconds,
    )
    return statistics.fmean(rewards[-3:]) > rewards[0] + 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path)
    parser.add_argument("--parts", nargs="+", default=["tests", "bf16", "w8a8"], choices=["tests", "bf16", "w8a8"])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--args", default="--enforce-eager", help="The sampler's engine.args.")
    parser.add_argument("--reload", choices=["restart", "auto"])
    parser.add_argument(
        "--node", default="{}", help="More keys for the sampler, such as '{family: cuda, card: H100, cards: 1}'."
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    vllm = options.vllm.absolute()
    passed = []
    for part in options.parts:
        if part == "tests":
            tests = [sys.executable, "-m", "pytest", "-q", "tests/sampler/test_real_engine.py", f"--vllm={vllm}"]
            passed.append(subprocess.run(tests, cwd=ROOT, check=False).returncode == 0)
        else:
            passed.append(quick_start(vllm, part, options))
    raise SystemExit(0 if all(passed) else "A test failed, or a run did not learn.")


if __name__ == "__main__":
    main()
