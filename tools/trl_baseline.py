"""TRL's GRPO trainer on the CPU, for `bench_trainer`. It runs in an environment of its own that has trl."""

import itertools
import json
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

model, data, tokens, steps, micro_batch = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
ends = []


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_, **__):
        ends.append(time.monotonic())

    on_step_end = on_train_begin


def reward(completions, **_):
    return [random.random() for _ in completions]


questions = [json.loads(line)["question"] for line in data.read_text().splitlines()]
with tempfile.TemporaryDirectory() as scratch:
    settings = GRPOConfig(
        scratch,
        use_cpu=True,
        bf16=True,
        gradient_checkpointing=False,
        num_generations=8,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=64 // micro_batch,
        max_completion_length=tokens,
        max_steps=steps,
        learning_rate=1e-6,
        beta=0,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])
    trainer = GRPOTrainer(model, reward, settings, rows, callbacks=[Stopwatch()])
    trainer.train()
lengths = [each["completions/mean_length"] for each in trainer.state.log_history if "completions/mean_length" in each]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(
    "\n" + json.dumps({"seconds": [b - a for a, b in itertools.pairwise(ends)], "lengths": lengths, "peak_gib": peak})
)
