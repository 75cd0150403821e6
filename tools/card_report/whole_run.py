"""A part: a short run of a small model on one card, which trains and samples in turns, with every fused kernel on."""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from tools.card_report.cases import KILLED_AT_STEP, RUNS, STEPS
from tools.card_report.models import random_model, save_tokenizer, small_config
from tools.card_report.parts import answer, own_arguments, write_inventory
from tools.runs import YETO, running
from yeto import api
from yeto.modeling.devices import HOST

REWARD = "def score(solution_str):\n    return sum(map(str.isdigit, solution_str)) / 12\n"
LARGEST_KL = 0.02
"""To the sampler, for a token. The two sides compute the same policy, so only rounding may part them."""


def write_inputs(scratch: Path, folder: Path, name: str) -> Path:
    kind, format, keys = RUNS[name]
    random_model(small_config(kind), HOST).save_pretrained(folder / "model")
    save_tokenizer(folder / "model")
    rows = [{"prompt": f"what is {number} + 1?", "answer": str(number + 1)} for number in range(128)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    job = {"model": "model", "data": "rows.jsonl", "reward": "reward.py:score", "steps": STEPS, **keys}
    job["optimizer"] = {"lr": 2e-3}
    job["rollout"] = {"max_new_tokens": 12, "reward_workers": 1, "staleness": 0}
    job["trainer"] = {"fused": True, **keys.get("trainer", {})}
    (folder / "job.yaml").write_text(json.dumps(job))

    shared = {name: value for name, value in os.environ.items() if name.endswith("_CACHE_DIR")}
    node = {"format": format, "work_dir": str(folder / "work"), "env": {"OMP_NUM_THREADS": "1", **shared}}
    node["skip_checks"] = ["busy", "memory"]  # the other parts use the card too
    return write_inventory(scratch, folder, **node)


def kill_the_trainer(folder: Path, inventory: Path, launch: subprocess.Popen[bytes]) -> None:
    while launch.poll() is None:
        has_started = bool(running(f"{folder}/", "rank"))
        if has_started and len(api.metrics("run", node_inventory=inventory)) >= KILLED_AT_STEP:
            for rank in running(f"{folder}/", "rank"):
                rank.kill()
            return
        time.sleep(0.05)


def ask(inventory: Path, *words: str) -> str:
    command = [*YETO, "rl", *words, "run", "--node-inventory", inventory]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def figures(inventory: Path, logs: str) -> dict[str, Any]:
    steps = api.metrics("run", node_inventory=inventory)
    verdicts = [line.partition("kernel for ")[2] for line in logs.splitlines() if "kernel for " in line]
    return {
        "rewards": [round(step["reward/mean"], 3) for step in steps],
        "kl_to_sampler": statistics.median(step["rollout_corr/k3_kl"] for step in steps),
        "step_s": statistics.median(step["timing_s/step"] for step in steps),
        "restarts": sum(island["restarts"] for island in api.status("run", node_inventory=inventory)["islands"]),
        "audit": json.loads(ask(inventory, "audit", "--deep", "--json"))["ok"],
        "kernels_taken": len({verdict for verdict in verdicts if ": plain torch" not in verdict}),
        "kernels_refused": sorted({verdict for verdict in verdicts if ": plain torch" in verdict}),
    }


def main() -> None:
    scratch, folder, [name] = own_arguments()
    inventory = write_inputs(scratch, folder, name)
    launch = subprocess.Popen([*YETO, "rl", "launch", "--node-inventory", inventory, "--run", "run"])
    if name == "kill":
        kill_the_trainer(folder, inventory, launch)
    status = launch.wait()
    logs = ask(inventory, "logs")
    if status:
        print(logs)
        return answer(ok=False, error=f"The launch exited with status {status}.")

    found = figures(inventory, logs)
    checks = {
        "It lacks steps.": len(found["rewards"]) == STEPS,
        "It did not learn.": found["rewards"][-1] > 2 * found["rewards"][0],
        "The trainer and the sampler disagree.": found["kl_to_sampler"] <= LARGEST_KL,
        "Its audit failed.": found["audit"],
        f"It restarted {found['restarts']} times.": found["restarts"] == (name == "kill"),
    }
    errors = [error for error, passed in checks.items() if not passed]
    answer(ok=not errors, error=" ".join(errors) or None, **found)


if __name__ == "__main__":
    main()
