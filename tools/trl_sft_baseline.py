"""TRL's SFT trainer on the CPU, for `bench_sft`. It runs in an environment of its own that has trl."""

import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

model, data, rows_per_step, learning_rate, precision = sys.argv[1:]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
ends = []


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_, **__):
        ends.append(time.monotonic())

    on_step_end = on_train_begin


def marked_tokenizer():
    """TRL learns only what the template marks, and SmolLM2's has no marks."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    marked_turn = (
        "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
        "{% generation %}{{message['content'] + '<|im_end|>'}}{% endgeneration %}"
        "{% else %}{{message['content'] + '<|im_end|>'}}{% endif %}{{'\n'}}"
    )
    assert turn in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(turn, marked_turn)
    return tokenizer


with tempfile.TemporaryDirectory() as scratch:
    settings = SFTConfig(
        scratch,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        bf16=precision == "bf16",
        gradient_checkpointing=False,
        assistant_only_loss=True,
        max_length=2048,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=int(rows_per_step) // 2,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=float(learning_rate),
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        logging_steps=1,
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer = SFTTrainer(
        model, settings, train_dataset=rows, processing_class=marked_tokenizer(), callbacks=[Stopwatch()]
    )
    trainer.train()
losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
print(json.dumps({"losses": losses, "seconds": [end - start for start, end in itertools.pairwise(ends)]}))
