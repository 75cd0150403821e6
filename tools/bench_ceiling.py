"""The best MFU that published models could reach, by `yeto rl plan --rehearse` with the plan's own choices."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from tools.published_models import CONFIGS
from tools.runs import ROOT, report
from yeto import api

ROLLOUT = {"prompts_per_step": 128, "answers_per_prompt": 8, "max_prompt_tokens": 512, "max_new_tokens": 4096}
CASES = [
    *("Qwen3-8B w8a8", "Qwen3-8B bf16", "Qwen3-1.7B w8a8", "Llama-3.1-8B w8a8"),
    *("Qwen3-30B-A3B w8a8", "Qwen3-30B-A3B bf16", "Mixtral-8x7B w8a8", "GLM-5.3-Flash w4a8"),
]


def rehearsed(case: str, scratch: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """GLM has its example's 256 cards, and the others one node of eight H100s."""
    name, format = case.split()
    (scratch / "config.json").write_text(json.dumps(CONFIGS[name]))
    overrides = {"model": str(scratch), **(overrides or {})}
    if name.startswith("GLM"):
        job = ROOT / "examples/glm-5.3-flash/job.yaml"
        return api.plan(ROOT / "inventories/ppu-ascend.yaml", job=job, overrides=overrides, rehearse=True)
    node = {"family": "cuda", "card": "H100", "cards": 8, "host_memory_gib": 2048}
    nodes = [
        {"ssh": "trainer.invalid", "role": "trainer", **node},
        {"ssh": "sampler.invalid", "role": "sampler", "format": format, **node},
    ]
    (scratch / "nodes.yaml").write_text(json.dumps({"store": "s3://unused", "nodes": nodes}))
    (scratch / "job.yaml").write_text(json.dumps({"data": "rows.jsonl", "reward": "gsm8k", "rollout": ROLLOUT}))
    return api.plan(scratch / "nodes.yaml", overrides=overrides, rehearse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="'MODEL FORMAT'")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON")
    options = parser.parse_args()
    overrides = {key: json.loads(value) for key, value in (setting.split("=") for setting in options.set)}
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            plan = rehearsed(case, Path(scratch), overrides)
        rehearsal = plan["rehearsal"]
        choices = ("offload", "expert_parallel", "sequence_parallel", "recomputed_layers", "layers", "step_s")
        report(
            case,
            best_mfu=rehearsal["best_mfu"],
            megabytes_a_token=rehearsal["memory_bytes"] / rehearsal["tokens"] / 1e6,
            tokens=rehearsal["tokens"],
            **{key: plan[key] for key in choices},
            planned_gib=plan["device_gib"],
            rehearsed_gib=rehearsal["peak_gib"] + 3,
            time_shares=rehearsal["time_shares"],
        )


if __name__ == "__main__":
    main()
