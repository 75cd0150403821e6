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
QUICK_START = {"rollout.staleness": 0.125, "optimizer.lr": 4e-5, "optimizer.schedule": "linear", "checkpoint.every": 5}
MIXTURE = {
    "hidden_size": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "tie_word_embeddings": True,
}


def save_mixture(folder: Path) -> str:
    """A random Qwen3-MoE of 184M parameters. Under TRL, no published one would fit in memory."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.Qwen3MoeConfig(vocab_size=len(tokenizer), **ids, **MIXTURE)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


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


def theirs(python: Path, model: str, data: Path, tokens: int) -> None:
    """Its micro-batches are the largest that stay well within memory."""
    steps, micro_batch = (3, 16) if tokens < 64 else (2, 8)
    command = [python, ROOT / "tools/trl_baseline.py", model, data, *map(str, (tokens, steps, micro_batch))]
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
    parser.add_argument("--quick-start", action="store_true", help="Take the quick start's settings.")
    parser.add_argument("--mixture", action="store_true", help="Train a small mixture of experts.")
    options = parser.parse_args()
    settings = dict(setting.split("=", 1) for setting in options.set)
    if options.quick_start:
        settings = QUICK_START | settings
    if options.part == "memory":
        memory(options.data, options.steps or 200, settings)
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = save_mixture(Path(scratch)) if options.mixture else MODEL
        speed(options.data, options.tokens, options.steps or 8, {"model": model} | settings)
        if options.trl:
            theirs(options.trl, model, options.data, options.tokens)


if __name__ == "__main__":
    main()
