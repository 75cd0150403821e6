"""Under torchrun: trains models with a scalar head, alone or as PPO's critic, and saves what they come to."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from yeto.algorithms.advantages import advantages_of_step
from yeto.algorithms.critic_job import critic_job
from yeto.config.job import Job
from yeto.exchange.samples import Group
from yeto.modeling.devices import join_island
from yeto.processes import die_with_parent, run_worker
from yeto.quant.classifier import as_classifier
from yeto.quant.source import Source
from yeto.trainer.backends.factory import trained_model
from yeto.trainer.broadcasts import gather
from yeto.trainer.packing import MicroBatch
from yeto.trainer.ranks import Ranks
from yeto.trainer.step import StepRunner
from yeto.trainer.trees import lone_sequence


def write_release(policy, layout, folder):
    exporter = policy.exporter(layout)
    own = [(number, data) for number, data, _ in exporter.blocks(exporter.snapshot(), None, with_constant=True)]
    by_rank = gather(own)
    if dist.get_rank():
        return
    blocks = sorted((block for blocks in by_rank for block in blocks), key=lambda block: block[0])
    content = b"".join(data.tobytes() for _, data in blocks)
    folder.mkdir()
    sizes = {file.name: file.size for file in layout.files}
    sizes |= {name: len(small) for name, small in layout.small_files().items()}
    for file in exporter.block_layout.record.files:
        (folder / file.name).write_bytes(content[: sizes[file.name]])
        content = content[sizes[file.name] :]


def train_classifier(job, ranks, tokens, release_folder):
    """Returns each token's value."""
    source = as_classifier(Source.open(Path(job.model)))
    model = trained_model(source, None, job, ranks)
    batch = MicroBatch([lone_sequence(tokens)], ranks.device.place)
    for _ in range(2):  # behind a head of zeros, the layers have no gradient yet
        model.sync_weights()
        model.forward_backward([batch], 0.5, lambda _, scores: (scores.logprobs - 1).square().sum())
        model.optimizer_step(0.01)
    write_release(model, source.unquantized_layout(), release_folder)
    return model.logprobs(batch, 0.5).logprobs.tolist()


def first_gradients(model):
    """The result is filled at the model's first update."""
    gradients = {}

    def keep():
        own = [(shard.name, shard.rows, shard.full_shape, shard.master.grad) for shard in model.trained]
        for name, rows, shape, gradient in (shard for shards in gather(own) for shard in shards):
            gradients.setdefault(name, torch.full(shape, torch.nan))[rows.start : rows.stop] = gradient
        model.before_update = lambda: None

    model.before_update = keep
    return gradients


def take_ppo_step(job, ranks, groups):
    base = Source.open(Path(job.model))
    source = Source.open(Path(job.critic.model))
    policy = trained_model(base, None, job, ranks)
    critic = trained_model(as_classifier(source), None, critic_job(job, base.config, source.config), ranks)
    policy.sync_weights()
    critic.sync_weights()
    found = {"policy": first_gradients(policy), "critic": first_gradients(critic)}
    groups = [Group.model_validate(group) for group in groups] if ranks.is_first else []
    runner = StepRunner(policy, {}, job, critic=critic)
    metrics, _, _ = runner.train(groups, advantages_of_step(groups, job), 0.01, critic_lr=0.01)
    return found | metrics | {"updates": (policy.updates, critic.updates)}


def main():
    folder = Path(sys.argv[1])
    device = join_island("cpu")
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        job = Job.model_validate(case["job"])
        ranks = Ranks(device, job.trainer)
        if job.method.has_critic:
            found = take_ppo_step(job, ranks, case["groups"])
        else:
            found = train_classifier(job, ranks, case["tokens"], folder / name)
        if ranks.is_first:
            torch.save(found, folder / f"{name}.pt")
    dist.barrier()


die_with_parent()  # a test that runs out of time kills only torchrun
run_worker(main)
