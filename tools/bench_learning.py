"""The quick start over several seeds: as it is, without the matching grid, on a second task, and at other staleness."""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from tools.runs import ROOT, launch, report

SECOND_TASK = object()
ARMS: dict[str, dict[str, object]] = {
    "sums": {},
    "no-grid": {"trainer.match_grid": False},
    "larger": {"data": SECOND_TASK},
    "synchronous": {"rollout.staleness": 0},
    "a-step-ahead": {"rollout.staleness": 1},
}


def write_second_task(path: Path) -> None:
    """Copying, not arithmetic, and in other words than the sums."""
    pairs = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100) if a != b], 400)
    rows = ({"prompt": f"Which is larger, {a} or {b}?", "answer": max(a, b)} for a, b in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    for arm in options.arms:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                write_second_task(larger := Path(scratch, "larger.jsonl"))
                settings = {key: larger if value is SECOND_TASK else value for key, value in ARMS[arm].items()}
                settings |= {"seed": seed, **dict(each.split("=", 1) for each in options.set)}
                outcome = launch(ROOT / "inventories/local.yaml", settings, "--store", f"file://{scratch}/store")
            rewards, kl = outcome.column("reward/mean"), outcome.column("rollout_corr/kl")
            figures = {
                "first_reward": rewards[0],
                "last_three": statistics.fmean(rewards[-3:]),
                "first_kl": kl[0],
                "median_kl": statistics.median(kl),
                "largest_kl": max(kl),
                "seconds": outcome.seconds,
                "seconds_to_0.85": next(
                    (outcome.reached[step] for step, each in enumerate(rewards, 1) if each >= 0.85), None
                ),
                "median_step_s": statistics.median(outcome.column("timing_s/step")),
                "peak_gib": outcome.peak_gib,
                "median_release_bytes": statistics.median(outcome.column("release/bytes")),
            }
            report(arm, seed=seed, **figures)


if __name__ == "__main__":
    main()
