"""SFT beside TRL's, on conversations of mixed length: the loss of each step, and the tokens a second."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from tools.runs import MODEL, ROOT, launch, report
from yeto.hardware.processor import computes_in_bf16

ROWS_PER_STEP = 8
LEARNING_RATE = 2e-5


def write_conversations(data: Path, path: Path, count: int) -> None:
    """Each has one to three of GSM8K's questions, with their worked answers."""
    problems = map(json.loads, data.read_text().splitlines())
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for problem in [next(problems) for _ in range(chance.randint(1, 3))]:
                messages.append({"role": "user", "content": problem["question"]})
                messages.append({"role": "assistant", "content": problem["answer"]})
            print(json.dumps({"messages": messages}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trl", required=True, metavar="PYTHON", help="An interpreter that has trl.")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        write_conversations(options.data, rows, options.steps * ROWS_PER_STEP)
        job = {
            "model": MODEL,
            "data": str(rows),
            "algorithm": {"name": "sft"},
            "steps": options.steps,
            "prompts": {"shuffle": False},
            "optimizer": {"lr": LEARNING_RATE, "weight_decay": 0},
            "rollout": {"prompts_per_step": ROWS_PER_STEP, "max_new_tokens": 1536},
        }
        Path(scratch, "job.yaml").write_text(json.dumps(job))
        Path(scratch, "nodes.yaml").write_text((ROOT / "inventories/local.yaml").read_text())
        outcome = launch(Path(scratch, "nodes.yaml"), {})
        precision = "bf16" if computes_in_bf16() else "fp32"  # emulated BF16 would slow TRL unfairly
        baseline = ROOT / "tools/trl_sft_baseline.py"
        command = [options.trl, baseline, MODEL, rows, ROWS_PER_STEP, LEARNING_RATE, precision]
        theirs = json.loads(subprocess.check_output(list(map(str, command)), text=True).splitlines()[-1])
    losses = outcome.column("sft/loss")
    tokens = outcome.column("perf/total_num_tokens")

    def tokens_per_s(seconds: list[float]) -> float:
        return statistics.median(count / time for count, time in zip(tokens, seconds, strict=True))

    report(
        "sft",
        losses=losses,
        trl_losses=theirs["losses"],
        largest_gap=max(abs(own / other - 1) for own, other in zip(losses, theirs["losses"], strict=True)),
        tokens_per_s=tokens_per_s(outcome.column("timing_s/step")),
        trl_tokens_per_s=tokens_per_s(theirs["seconds"]),
    )


if __name__ == "__main__":
    main()
