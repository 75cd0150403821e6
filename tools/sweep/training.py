"""Under torchrun, on two ranks: a step of each architecture that passed its model check, for `comparison` to check."""

import json
import random
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tools.sweep.outcomes import be_quiet
from yeto.config.job import Job
from yeto.families import has_experts, modes_off
from yeto.families.table import architectures, read_table
from yeto.model_check.checks import tree_of
from yeto.model_check.tiny import cause_of
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels import Kernels
from yeto.processes import run_worker
from yeto.quant.convert import release_layouts
from yeto.quant.layout import Layout
from yeto.quant.source import Source
from yeto.trainer.backends.fsdp2.policy import Policy
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks

_chance = random.Random(1)
SEQUENCES = [[_chance.choices(range(10, 80), k=length) for length in lengths] for lengths in ((4, 20), (1, 2))]
"""A prompt and an answer for each rank. The second is so short that some experts get no token."""
BF16_SEQUENCES = [[_chance.choices(range(10, 80), k=length) for length in (4, 20)] for _ in range(8)]
"""Rounding at one token moves all that follow it, so one sequence is too small a sample of BF16's error."""
_LEARNING_RATE = 1e-3


def formats_of(config: dict[str, Any]) -> list[str]:
    return ["bf16", *(scheme for scheme in ("w4a8", "w8a8") if scheme not in modes_off(config))]


def _from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _policy(source: Source, dtype: torch.dtype) -> Policy:
    divides_experts = has_experts(source.config) and "expert_parallel" not in modes_off(source.config)
    trainer = {"expert_parallel": 2 if divides_experts else 1, "activation_checkpointing": True}
    job = Job.model_validate({"model": "tiny", "data": "none", "reward": "none", "trainer": trainer})
    policy = Policy(source, None, job, Ranks(Device(HOST, dtype, Kernels()), job.trainer))
    policy.sync_weights()
    return policy


def _gradients(policy: Policy) -> dict[str, torch.Tensor]:
    """Of the sum of both ranks' log-probs. The step is then taken."""
    own: list[Any] = []

    def keep() -> None:
        own.extend((shard.name, shard.rows, shard.master.grad.clone()) for shard in policy.trained)

    batch = MicroBatch([tree_of(*SEQUENCES[policy.ranks.rank])], HOST)
    policy.settings = policy.settings.model_copy(update={"grad_clip": float("inf")})
    policy.before_update = keep
    policy.forward_backward([batch], 1.0, lambda _, scores: scores.logprobs.sum())
    policy.optimizer_step(_LEARNING_RATE)
    if not own:
        raise ArithmeticError("the gradient is not finite")
    whole = {shard.name: torch.zeros(shard.full_shape) for shard in policy.trained}
    for name, rows, gradient in (part for parts in _from_all_ranks(own) for part in parts):
        whole[name][rows.start : rows.stop] = gradient
    return {shard.name: whole[shard.name].view(shard.shape) for shard in policy.trained}


def _logprobs(policy: Policy, sequence: list[list[int]]) -> torch.Tensor:
    return policy.logprobs(MicroBatch([tree_of(*sequence)], HOST), 1.0).logprobs


def write_release(policy: Policy, layout: Layout, folder: Path) -> None:
    """Write the blocks that the ranks would publish, and leave the policy on that grid."""
    exporter = policy.exporter(layout)
    own = {number: data for number, data, _ in exporter.blocks(exporter.snapshot(), None, with_constant=True)}
    blocks = {number: data for part in _from_all_ranks(own) for number, data in part.items()}
    if policy.ranks.rank:
        return
    folder.mkdir()
    numbers = iter(range(len(exporter.block_layout.blocks)))
    for file in exporter.block_layout.record.files:
        (folder / file.name).write_bytes(b"".join(blocks[next(numbers)].tobytes() for _ in file.blocks))


def _train(folder: Path) -> dict[str, Any]:
    source = Source.open(folder / "base")
    in_bf16 = _policy(source, torch.bfloat16)
    results: dict[str, Any] = {"logprobs in bf16": torch.cat([_logprobs(in_bf16, each) for each in BF16_SEQUENCES])}
    _gradients(in_bf16)

    policy = _policy(source, torch.float32)
    results["gradients"] = _gradients(policy)
    for format, layout in release_layouts(source, formats_of(source.config), None).items():
        write_release(policy, layout, folder / format)
        results[format] = _logprobs(policy, SEQUENCES[0])
    return results


def main() -> None:
    be_quiet()
    scratch = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))  # a rank that fails alone must end the sweep
    architectures().clear()
    architectures().update(read_table(scratch / "architectures.json"))
    for model_type in json.loads((scratch / "passed.json").read_text()):
        try:
            results = _train(scratch / model_type)
        except Exception as error:  # both ranks meet it
            results = {"failure": cause_of(error)}
            print(model_type, traceback.format_exc(limit=-3), file=sys.stderr)
            dist.barrier()  # it raises if the ranks have lost each other
        if not dist.get_rank():
            torch.save(results, scratch / model_type / "results.pt")
    dist.barrier()


if __name__ == "__main__":
    run_worker(main)
