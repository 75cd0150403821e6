"""yeto's optimizer step, with the plan's own choices for this card."""

import json
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.card_report.cases import Work
from tools.card_report.models import parsed, random_model, save_tokenizer
from tools.card_report.parts import write_inventory
from yeto import api
from yeto.algorithms.advantages import advantages_of_step
from yeto.config.job import Job
from yeto.exchange.samples import Answer, Group
from yeto.modeling.devices import join_island
from yeto.quant.source import Source
from yeto.trainer.backends.factory import trained_model
from yeto.trainer.metrics import WorkCounter
from yeto.trainer.ranks import Ranks
from yeto.trainer.step import StepRunner

CHOICES = ("offload", "micro_batch_tokens", "recomputed_layers")


def _job(folder: Path, work: Work) -> dict[str, Any]:
    keys = ("prompts_per_step", "answers_per_prompt", "max_prompt_tokens", "max_new_tokens")
    rollout = dict(zip(keys, work, strict=True))
    return {"model": str(folder / "model"), "data": "rows.jsonl", "reward": "gsm8k", "rollout": rollout}


def plan_of(
    scratch: Path, folder: Path, config: dict[str, Any], format: str, work: Work, *, rehearse: bool = False
) -> dict[str, Any]:
    parsed(config).save_pretrained(folder / "model")
    save_tokenizer(folder / "model")
    (folder / "job.yaml").write_text(json.dumps(_job(folder, work)))
    return api.plan(write_inventory(scratch, folder, format=format), rehearse=rehearse)


def _random_groups(work: Work, vocabulary: int) -> list[Group]:
    chance = random.Random(0)

    def draw(length: int) -> list[int]:
        return chance.choices(range(2, vocabulary - 1), k=length)

    def answer() -> Answer:
        length = work.answer_tokens
        sampled = {"logprobs": [-12.0] * length, "mask": [1] * length, "releases": [(0, length)]}
        return Answer(tokens=draw(length), **sampled, reward=chance.random(), text="", truncated=True)

    return [
        Group(prompt=number, prompt_tokens=draw(work.prompt_tokens), answers=[answer() for _ in range(work.answers)])
        for number in range(work.prompts)
    ]


def prepare(
    family: Any, folder: Path, config: dict[str, Any], format: str, work: Work, plan: dict[str, Any]
) -> tuple[Callable[[], None], dict[str, Any]]:
    """A function that takes the step and refreshes the grid, and figures that it keeps up to date."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    device = join_island(family)
    random_model(config, device.place).save_pretrained(folder / "model")
    job = Job.model_validate(_job(folder, work) | {"trainer": {key: plan[key] for key in CHOICES}})
    source = Source.open(folder / "model")
    grid = None if format == "bf16" else source.quantized_layout(format)
    policy = trained_model(source, grid, job, Ranks(device, job.trainer))
    policy.sync_weights()
    runner = StepRunner(policy, {}, job)
    groups = _random_groups(work, parsed(config).get_text_config().vocab_size)
    [step_plan] = runner.plans(groups, advantages_of_step(groups, job))
    sizes = {name: shape.numel() for name, shape in policy.shapes.items()}
    figures = {
        "flops": WorkCounter(source.config, sizes, job, 0)([step_plan]),
        "passes": len(step_plan.mini_batches[0].learning),
        "kernels": policy.kernels.report,
    }

    def step() -> None:
        _, [figures["gradient_norm"]] = runner.run_plan(step_plan, job.optimizer.lr)
        policy.sync_weights()

    return step, figures
