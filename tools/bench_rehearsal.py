"""Plans and rehearses each model in a folder of configs on a pool of its size, as a user would."""

import argparse
import json
import tempfile
from pathlib import Path

from tools.runs import YETO, report, timed

PPU = {"family": "ppu", "card": "810E", "cards": 16}
ASCEND = {"family": "npu", "card": "910C", "cards": 16}


def pool_for(config: dict) -> tuple[dict, int]:
    """A trainer node, and how many of them."""
    text = config.get("text_config", config)
    if text["hidden_size"] <= 2048:
        return ASCEND, 4
    return PPU, 16 if text["hidden_size"] <= 4096 else 32


def measure(model: Path, settings: list[str], scratch: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    node, count = pool_for(config)
    nodes = [{"ssh": f"trainer-{number}.invalid", "role": "trainer", **node} for number in range(count)]
    nodes += [{"ssh": f"sampler-{number}.invalid", "role": "sampler", "island": "s", **ASCEND} for number in range(2)]
    inventory = {"store": "s3://unused", "defaults": {"host_memory_gib": 2048, "fabric": "roce"}, "nodes": nodes}
    (scratch / "nodes.yaml").write_text(json.dumps(inventory))
    prompt_tokens = 8192 if config["model_type"] == "qwen3_vl_moe" else 2048
    rollout = {"prompts_per_step": 64, "max_prompt_tokens": prompt_tokens, "max_new_tokens": 32_768}
    job = {"model": str(model.resolve()), "data": "rows.jsonl", "reward": "gsm8k", "rollout": rollout}
    (scratch / "job.yaml").write_text(json.dumps(job))

    command = [*YETO, "rl", "plan", "--node-inventory", scratch / "nodes.yaml", "--rehearse", "--json"]
    command += [word for setting in settings for word in ("--set", setting)]
    seconds, megabytes = timed(["sh", "-c", '"$@" > "$0" 2> /dev/null; test -s "$0"', scratch / "plan.json", *command])
    plan = json.loads((scratch / "plan.json").read_text())
    if "rehearsal" not in plan:
        report(model.name, **plan)
        return
    rehearsal = plan["rehearsal"]
    report(
        model.name,
        **{key: plan[key] for key in ("fits", "ranks", "expert_parallel", "sequence_parallel", "offload", "step_s")},
        **{key: rehearsal[key] for key in ("tokens", "sequences", "operators")},
        megabytes_a_token=rehearsal["collective_bytes"] / rehearsal["tokens"] / 1e6,
        planned_gib=plan["device_gib"],
        rehearsed_gib=rehearsal["peak_gib"] + 3,
        error=plan["device_gib"] / (rehearsal["peak_gib"] + 3) - 1,
        seconds=seconds,
        memory_mb=megabytes,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="Folders that each hold a config.json.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, options.set, Path(scratch))


if __name__ == "__main__":
    main()
