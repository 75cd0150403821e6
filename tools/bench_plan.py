"""`plan`'s estimate of a cpu trainer's memory, beside the measured peak of real runs on models of several shapes."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.cli import write_local_inventory
from tests.support.models import save_tokenizer
from tools.runs import RANDOM_REWARD, YETO, launch, report

BASE = {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8000, "eos_token_id": 1}
SHAPES = {
    "wide": ("llama", {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 6}, 1, {}),
    "long": (
        "llama",
        {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16},
        1,
        {"micro_batch_tokens": 4096},
    ),
    "mixture": (
        "qwen3_moe",
        {
            "hidden_size": 384,
            "moe_intermediate_size": 256,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "num_hidden_layers": 6,
        },
        2,
        {},
    ),
    # The estimate's three constants for a processor were fitted to the shapes above, and not to those below.
    "fused-experts": (
        "granitemoe",
        {
            "hidden_size": 512,
            "intermediate_size": 384,
            "num_local_experts": 16,
            "num_experts_per_tok": 2,
            "num_hidden_layers": 8,
        },
        1,
        {},
    ),
    "vocabulary": (
        "qwen2",
        {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 60_000},
        1,
        {"activation_checkpointing": True},
    ),
    "half-frozen": (
        "mistral",
        {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 10},
        2,
        {"train_layers": 5, "micro_batch_tokens": 1024},
    ),
}


def measure(name: str, folder: Path) -> None:
    family, sizes, ranks, trainer = SHAPES[name]
    config = transformers.AutoConfig.for_model(family, **BASE | sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    save_tokenizer(folder / "model")
    (folder / "reward.py").write_text(RANDOM_REWARD)
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "a" * 478, "answer": 1}))
    rollout = {"prompts_per_step": 8, "answers_per_prompt": 4, "max_prompt_tokens": 480, "max_new_tokens": 8}
    job = {"model": "model", "data": "rows.jsonl", "reward": "reward.py:score", "rollout": rollout, "trainer": trainer}
    (folder / "job.yaml").write_text(json.dumps(job))
    inventory = write_local_inventory(folder, {"cards": ranks, "host_memory_gib": 16})
    plan = json.loads(subprocess.check_output([*YETO, "rl", "plan", "--node-inventory", inventory, "--json"]))
    measured = max(launch(inventory, {"steps": 4, "checkpoint.every": 2}).trainer_gib.values())
    terms = plan["modes"]["none"]["host_per_rank"]
    report(
        name,
        ranks=ranks,
        estimate_gib=plan["host_gib"],
        measured_gib=measured,
        error=plan["host_gib"] / measured - 1,
        terms=terms,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    for name in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch))


if __name__ == "__main__":
    main()
