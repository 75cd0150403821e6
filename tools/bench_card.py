"""The trainer's step on one card, on random weights of published shapes: its time, and its memory beside the plan's."""

import argparse
import gc
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from tools.runs import report
from yeto.algorithms.advantages import advantages_of_step
from yeto.config.job import Job
from yeto.exchange.samples import Answer, Group
from yeto.modeling.counting import count
from yeto.modeling.devices import Device, join_island
from yeto.plan.memory import TrainerModel
from yeto.plan.pipeline import PipelineModel
from yeto.quant.source import Source
from yeto.trainer.backends.choosing import trained_model
from yeto.trainer.metrics import WorkCounter
from yeto.trainer.ranks import Ranks
from yeto.trainer.step import StepRunner

QWEN3 = {"vocab_size": 151_936, "hidden_size": 2048, "head_dim": 128, "max_position_embeddings": 40_960}
MODELS = {
    "Qwen3-1.7B": transformers.Qwen3Config(
        **QWEN3,
        num_hidden_layers=28,
        intermediate_size=6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "3 layers of Qwen3-30B-A3B": transformers.Qwen3MoeConfig(
        **QWEN3,
        num_hidden_layers=3,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}
SHORT = {"prompts_per_step": 4, "answers_per_prompt": 8, "max_prompt_tokens": 512, "max_new_tokens": 960}
LONG = {"prompts_per_step": 1, "answers_per_prompt": 2, "max_prompt_tokens": 2048, "max_new_tokens": 32_768}
ARMS = {
    "dense": ("Qwen3-1.7B", "w8a8", {"rollout": SHORT}),
    "dense-bf16": ("Qwen3-1.7B", None, {"rollout": SHORT}),
    "dense-lora": ("Qwen3-1.7B", "w8a8", {"rollout": SHORT, "lora": {}}),
    "dense-long": ("Qwen3-1.7B", "w8a8", {"rollout": LONG}),
    "moe": ("3 layers of Qwen3-30B-A3B", "w4a8", {"rollout": SHORT}),
    "moe-long": ("3 layers of Qwen3-30B-A3B", "w4a8", {"rollout": LONG}),
    "dense-megatron": ("Qwen3-1.7B", "w8a8", {"rollout": SHORT, "trainer": {"backend": "megatron"}}),
    "moe-megatron": ("3 layers of Qwen3-30B-A3B", "w4a8", {"rollout": SHORT, "trainer": {"backend": "megatron"}}),
}
"""The model, the grid that it trains on, and the job."""


def saved(name: str, scratch: Path, device: Device) -> Path:
    folder = scratch / name
    if not folder.exists():
        with device.place:
            model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16)
        model.save_pretrained(folder)
    return folder


def random_groups(job: Job) -> list[Group]:
    chance = random.Random(0)
    length = job.rollout.max_new_tokens

    def answer() -> Answer:
        sampled = {"logprobs": [-12.0] * length, "mask": [1] * length, "releases": [(0, length)]}
        tokens = chance.choices(range(QWEN3["vocab_size"]), k=length)
        return Answer(tokens=tokens, **sampled, reward=chance.random(), text="", truncated=True)

    return [
        Group(
            prompt=number,
            prompt_tokens=chance.choices(range(QWEN3["vocab_size"]), k=job.rollout.max_prompt_tokens),
            answers=[answer() for _ in range(job.rollout.answers_per_prompt)],
        )
        for number in range(job.rollout.prompts_per_step)
    ]


def measure(arm: str, device: Device, scratch: Path, steps: int) -> None:
    name, grid, keys = ARMS[arm]
    folder = saved(name, scratch, device)
    settings = {"micro_batch_tokens": 16_384, "offload": "none", **keys.get("trainer", {})}
    job = Job.model_validate({"model": str(folder), **keys, "trainer": settings})
    source = Source.open(folder)
    shapes = count(source.config)
    layout = source.quantized_layout(grid) if grid else source.unquantized_layout()
    policy = trained_model(source, layout if grid else None, job, Ranks(device, job.trainer))
    policy.sync_weights()
    step_runner = StepRunner(policy, None, job)
    groups = random_groups(job)
    [plan] = step_runner.plans(groups, advantages_of_step(groups, job))
    exporter = policy.exporter(layout)
    device.peak_memory()

    step_seconds = []
    for _ in range(1 + steps):  # the first warms up
        started = time.perf_counter()
        _, [norm] = step_runner.run_plan(plan, job.optimizer.lr)
        step_seconds.append(time.perf_counter() - started)
    started = time.perf_counter()
    exporter.snapshot()
    snapshot_s = time.perf_counter() - started

    seconds = statistics.median(step_seconds[1:])
    kind = PipelineModel if job.trainer.backend == "megatron" else TrainerModel
    estimate = kind(shapes, source.config, job, [grid or "bf16"], on_cpu=False).estimate(1, "none").device
    report(
        arm,
        parameters=shapes.parameters,
        step_s=seconds,
        tokens_a_second=sum(len(batch.inputs) for batch in plan.mini_batches[0].learning) / seconds,
        useful_tflops=WorkCounter(source.config, shapes.elements(), job)([plan]) / seconds / 1e12,
        snapshot_s=snapshot_s,
        peak_gib=device.peak_memory() / 2**30,
        planned_gib=(sum(estimate.values()) - estimate.get("runtime", 0)) / 2**30,
        gradient_norm=norm,
        kernels=json.dumps(policy.kernels.report),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["cuda", "ppu", "npu", "cpu"])
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=list(ARMS))
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    device = join_island(options.family)
    with tempfile.TemporaryDirectory() as scratch:
        for arm in options.arms:
            measure(arm, device, Path(scratch), options.steps)
            gc.collect()


if __name__ == "__main__":
    main()
