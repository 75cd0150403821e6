"""Under torchrun: saves the trainer's gradient of one batch, for each case in a file."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from yeto.config.job import Job
from yeto.exchange.samples import Group
from yeto.modeling.devices import join_island
from yeto.quant.source import Source
from yeto.trainer.policy import Policy
from yeto.trainer.sharding import gather_rows
from yeto.trainer.step import accumulate_gradient

folder = Path(sys.argv[1])
device = replace(join_island("cpu"), compute_dtype=torch.float32)
for name, case in json.loads((folder / "cases.json").read_text()).items():
    job = Job.model_validate(case["job"])
    source = Source.open(Path(job.model))
    policy = Policy(source, source.quantized_layout("w4a8") if job.trainer.match_grid else None, job.optimizer, device)
    for shard in policy.shards:
        policy.refresh(shard)
    accumulate_gradient(policy, [Group.model_validate(group) for group in case["groups"]], job)
    names = [name for name, _ in policy.model.named_parameters()]
    found = {
        name: gather_rows(shard.master.grad, len(shard.parameter)).clone()
        for name, shard in zip(names, policy.shards, strict=True)
    }
    start = policy.shards[0].master.clone()
    for _ in range(200):
        policy.shards[0].master.grad.fill_(1e-3)
        policy.step(1e-6)
    found["drift"] = (start - policy.shards[0].master).mean()
    start = policy.shards[0].master.clone()
    policy.shards[-1].master.grad.fill_(float("nan") if dist.get_rank() == dist.get_world_size() - 1 else 1)
    policy.step(1.0)
    found["drift after NaN"] = (start - policy.shards[0].master).abs().max()
    if dist.get_rank() == 0:
        save_file(found, folder / f"{name}-{dist.get_world_size()}.safetensors")
dist.destroy_process_group()
