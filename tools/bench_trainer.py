"""Whole steps on GSM8K questions beside TRL's GRPO trainer, and the trainer's memory over a long run."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from tools.runs import MODEL, RANDOM_REWARD, ROOT, Outcome, launch, report

ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}


def ours(data: Path, steps: int, settings: dict[str, object]) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "reward.py").write_text(RANDOM_REWARD)
        job = {"model": MODEL, "data": str(data.resolve()), "reward": "reward.py:score", "prompts": {"shuffle": False}}
        Path(scratch, "job.yaml").write_text(json.dumps(job))
        inventory = (ROOT / "inventories/local.yaml").read_text()
        Path(scratch, "local.yaml").write_text(inventory)
        return launch(Path(scratch, "local.yaml"), {"steps": steps, **settings})


def speed(data: Path, tokens: int, steps: int, settings: dict[str, object]) -> None:
    outcome = ours(data, steps, {"rollout.max_new_tokens": tokens, **settings})
    # The first step waits for the engine to start, and no sampling runs beside the last.
    seconds = outcome.column("timing_s/step")[1:-1]
    length = statistics.fmean(outcome.column("response_length/mean"))
    report(
        "yeto",
        tokens=tokens,
        mean_step_s=statistics.fmean(seconds),
        length=length,
        trainer_gib=max(outcome.trainer_gib.values()),
    )


def theirs(python: Path, data: Path, tokens: int) -> None:
    """Its micro-batches are the largest that stay well within memory."""
    steps, micro_batch = (3, 16) if tokens < 64 else (2, 8)
    command = [python, ROOT / "tools/trl_baseline.py", MODEL, data, *map(str, (tokens, steps, micro_batch))]
    found = json.loads(subprocess.check_output(command, env=os.environ | ALLOCATOR).splitlines()[-1])
    report(
        "trl",
        tokens=tokens,
        fastest_step_s=min(found["seconds"]),
        length=statistics.fmean(found["lengths"]),
        peak_gib=found["peak_gib"],
    )


def memory(data: Path, steps: int, settings: dict[str, object]) -> None:
    small = {"rollout.max_new_tokens": 4, "rollout.prompts_per_step": 1, "rollout.answers_per_prompt": 4}
    by_step = ours(data, steps, small | settings).trainer_gib
    tenths = [[size for step, size in by_step.items() if (step - 1) * 10 // steps == tenth] for tenth in range(10)]
    report(
        "trainer's GiB in each tenth of the run", steps=steps, peaks=[round(max(each), 2) for each in tenths if each]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--tokens", type=int, default=10)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--trl", type=Path, help="The Python of an environment that has trl.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = dict(each.split("=", 1) for each in options.set)
    if options.part == "memory":
        memory(options.data, options.steps or 200, settings)
        return
    speed(options.data, options.tokens, options.steps or 8, settings)
    if options.trl:
        theirs(options.trl, options.data, options.tokens)


if __name__ == "__main__":
    main()
