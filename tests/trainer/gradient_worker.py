"""Under torchrun: saves what the trainer makes of one step, for each case in a file."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from yeto.config.job import Job
from yeto.exchange.samples import Group
from yeto.modeling.devices import join_island
from yeto.processes import run_worker
from yeto.quant.source import Source
from yeto.trainer import step, step_plan
from yeto.trainer.backends.fsdp2 import scoring
from yeto.trainer.backends.fsdp2.model import ShardedModel
from yeto.trainer.backends.fsdp2.policy import Policy
from yeto.trainer.ranks import Ranks

folder = Path(sys.argv[1])
# The first rank alone lacks BF16, and the others must follow it.
os.environ["YETO_CPU_BF16"] = os.environ["RANK"]
device = join_island("cpu")
assert device.compute_dtype == torch.float32
scoring.LOGIT_CHUNK, step_plan.MEASURED_TOKENS = 5, 0


def take(case):
    job = Job.model_validate(case["job"])
    source, ranks, found, reference = Source.open(Path(job.model)), Ranks(device, job.trainer), {}, None
    policy = Policy(source, source.quantized_layout("w4a8") if job.trainer.match_grid else None, job, ranks)
    policy.refresh(policy.grid)
    if job.algorithm.kl_weight:
        (reference := ShardedModel(Source.open(Path(case["reference"])), job, ranks, frozen=True)).refresh({})

    def keep_gradient():
        for shard in policy.trained:
            found[shard.name] = ranks.gather_rows(shard.master.grad, len(shard.parameter)).clone().view(shard.shape)

    policy.before_update = keep_gradient
    images = {name: torch.tensor(value) for name, value in case.get("images", {}).items()}
    step_runner = step.StepRunner(policy, reference, job, lambda tree: images if tree.images else {})
    metrics, norms = step_runner.run([Group.model_validate(group) for group in case["groups"]], job.optimizer.lr)
    found |= {name: torch.tensor(value) for name, value in metrics.items() if value is not None}
    policy.before_update = lambda: None
    return policy, found | {"norm": torch.tensor(norms[-1])}


def drifts(policy):
    first, last = policy.trained[0].master, policy.trained[-1].master
    for _ in range(100):  # until Adam has forgotten the step
        first.grad.fill_(1)
        policy.optimizer_step(0)
    start = first.clone()
    for _ in range(200):
        first.grad.fill_(1)
        policy.optimizer_step(1e-6)
    middle = first.clone()
    last.grad.fill_(float("nan") if dist.get_rank() == dist.get_world_size() - 1 else 1)
    policy.optimizer_step(1.0)
    return {"drift": (start - middle).mean(), "drift after NaN": (middle - first).abs().max()}


def main():
    for name, case in json.loads((folder / f"cases-{dist.get_world_size()}.json").read_text()).items():
        policy, found = take(case)
        found |= drifts(policy) if name == "plain" else {}
        if dist.get_rank() == 0:
            save_file(found, folder / f"{name}-{dist.get_world_size()}.safetensors")
    dist.barrier()


run_worker(main)
