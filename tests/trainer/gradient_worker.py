"""Under torchrun: saves what the trainer makes of one step, for each case in a file."""

import dataclasses
import gc
import json
import os
import sys
import traceback
import typing
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import typing_extensions
from safetensors.torch import save_file

from tests.support import fusing, megatron_vendors, vendor_calls
from yeto.algorithms.advantages import advantages_of_step
from yeto.algorithms.own_loss import OwnLoss
from yeto.config.job import Job
from yeto.exchange.releases import blocks
from yeto.exchange.samples import Group
from yeto.families.attention import attention_sizes
from yeto.families.trees import Fork
from yeto.modeling.attention import packed
from yeto.modeling.attention import sparse as indexer
from yeto.modeling.devices import join_island
from yeto.modeling.kernels import delta_rule, sparse
from yeto.modeling.kernels.selection import choose_kernels
from yeto.processes import die_with_parent, run_worker
from yeto.quant.convert import release_layouts
from yeto.quant.source import Source
from yeto.trainer import step, step_plan, trees
from yeto.trainer.backends import scores
from yeto.trainer.backends.factory import frozen_model, trained_model
from yeto.trainer.probe import take_probe
from yeto.trainer.ranks import Ranks
from yeto.user_code import load_object

if sys.version_info < (3, 12):  # all that the newest megatron-core's layers need of Python 3.12
    typing.override = typing_extensions.override

folder = Path(sys.argv[1])
# The first rank alone lacks BF16, and the others must follow it.
os.environ["YETO_CPU_BF16"] = "1" if int(os.environ["RANK"]) else "0"
island_device = join_island(sys.argv[2])
assert island_device.compute_dtype == torch.float32 or not island_device.is_host
torch.backends.cudnn.allow_tf32 = False

# Small enough that a tiny model meets every loop over chunks, blocks and segments more than once.
scores.LOGIT_CHUNK = 5
step_plan.MEASURED_TOKENS = 0
trees._FEWEST_SHARED = 3
trees._FEWEST_SHARED_BY_GROUPS = 5
packed._MASK_TOKENS = 100
indexer.BLOCK_ELEMENTS = sparse.BLOCK_ELEMENTS = 30_000
delta_rule.SEGMENT_ELEMENTS = 200_000
blocks.MAX_BLOCK_BYTES = 500


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole_factors(policy):
    found = {}
    own = [(rows.name, rows.rows, rows.full_shape, values, values.grad) for rows, values in factors_of(policy)]
    for name, rows, shape, values, gradient in (factor for factors in from_all_ranks(own) for factor in factors):
        for key, part in ((name, values), (f"{name} gradient", gradient)):
            found.setdefault(key, torch.full(shape, torch.nan))[rows.start : rows.stop] = part
    return found


def factors_of(policy):
    return [factor for shard in policy.trained if shard.lora for factor in shard.lora.factors]


def whole_gradients(policy):
    gradients = {}
    own = [(shard.name, shard.rows, shard.full_shape, shard.master.grad) for shard in policy.trained]
    for name, rows, shape, gradient in (shard for shards in from_all_ranks(own) for shard in shards):
        gradients.setdefault(name, torch.full(shape, torch.nan))[rows.start : rows.stop] = gradient
    return {name: gradient.view(policy.shapes[name]) for name, gradient in gradients.items()}


def releases(policy, source):
    """The bytes of each format's files, end to end, from the blocks that the ranks would publish."""
    found = {}
    for format, layout in release_layouts(source, ["w4a8", "bf16"], None).items():
        exporter = policy.exporter(layout)
        own = [(number, data) for number, data, _ in exporter.blocks(exporter.snapshot(), None, with_constant=True)]
        by_rank = from_all_ranks(own)
        published = sorted((block for own in by_rank for block in own), key=lambda block: block[0])
        assert [number for number, _ in published] == list(range(len(exporter.block_layout.blocks)))
        found[f"release {format}"] = torch.cat([torch.tensor(data) for _, data in published])
    return found


def case_device(case, source, patch):
    device = dataclasses.replace(island_device, compute_dtype=torch.bfloat16 if case["bf16"] else torch.float32)
    fused = case["job"]["trainer"].get("fused", False)
    if device.is_host:  # `test_fused.py` compiles
        fusing.skip_the_compiler(patch)
    if not case["vendor"]:
        return device
    vendor_calls.install(patch, case["vendor"])
    kernels = choose_kernels(
        device, vendor_calls.DEVICE_TYPES[case["vendor"]], attention_sizes(source.config), True, fused
    )
    assert not [call for call in kernels.report.values() if call.startswith("plain")], kernels.report
    vendor_calls.CALLS.clear()
    return dataclasses.replace(device, kernels=kernels)


def take(case, patch):
    job = Job.model_validate(case["job"])
    source = Source.open(Path(job.model))
    ranks = Ranks(case_device(case, source, patch), job.trainer)
    policy = trained_model(source, source.quantized_layout("w4a8") if job.trainer.match_grid else None, job, ranks)
    found = releases(policy, source)
    for factor, values in factors_of(policy):  # B begins at 0, which would leave A no gradient
        drawn = torch.randn(factor.full_shape, generator=torch.Generator().manual_seed(0))
        values += 0.05 * drawn[factor.rows.start : factor.rows.stop].to(values.device)
    policy.sync_weights()
    if job.trainer.backend == "megatron":
        probe = take_probe(policy, list(range(2, 30)))
        found |= {"probe tokens": torch.tensor(probe.tokens), "probe": torch.tensor(probe.logprobs)}
    reference = None
    if case["reference"]:
        reference = frozen_model(Source.open(Path(case["reference"])), job, ranks)
        reference.refresh({})

    read_images = []

    def images(tree):
        read_images.append(tree.images)
        inputs = [case["images"][digest] for digest in tree.images]
        return {name: torch.cat([torch.tensor(each[name]) for each in inputs]) for name in inputs[0]}

    policy.before_update = lambda: found.update((whole_factors if job.lora else whole_gradients)(policy))
    step_runner = step.StepRunner(policy, dict.fromkeys(job.frozen_models, reference), job, images)
    if job.algorithm.loss:
        step_runner.own_loss = OwnLoss(load_object(job.algorithm.loss, {}))
    groups = [Group.model_validate(group) for group in case["groups"]] if ranks.is_first else []
    metrics, norms, plans = step_runner.train(groups, advantages_of_step(groups, job), job.optimizer.lr)
    policy.before_update = lambda: None
    assert len(read_images) == len(set(map(tuple, read_images)))
    shapes = [shape for plan in plans for batch in plan.mini_batches[0].learning for shape in batch.shapes]
    found["forks"] = torch.tensor(sum(isinstance(branch, Fork) for _, branches in shapes for branch in branches))
    assert job.trainer.fused is not True or not fusing.not_taken(policy.kernels.report), policy.kernels.report
    assert not case["vendor"] or vendor_calls.CALLS
    found |= {name: torch.tensor(value) for name, value in metrics.items() if value is not None}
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


def destroy_groups_since(earlier):
    """A gloo group's threads poll until it is freed, and a thousand of those starve a rank."""
    for group in list(dist.distributed_c10d._world.pg_map):
        if group not in earlier:
            dist.destroy_process_group(group)
    for found in gc.get_objects():  # these hold groups, in cycles through autograd that the collector cannot see
        is_megatrons = issubclass(type(found), torch.nn.Module) and type(found).__module__.startswith("megatron.")
        if is_megatrons or type(found) is Ranks:
            vars(found).clear()
    gc.collect()


def main():
    expected_calls = megatron_vendors.install(sys.argv[3]) if sys.argv[3] else set()
    first_groups = list(dist.distributed_c10d._world.pg_map)
    gc.freeze()
    for name, case in json.loads((folder / f"cases-{dist.get_world_size()}.json").read_text()).items():
        destroy_groups_since(first_groups)
        print("case", name, "begins with", psutil.Process().num_threads(), "threads", file=sys.stderr)
        try:
            with pytest.MonkeyPatch.context() as patch:
                policy, found = take(case, patch)
        except Exception:
            if dist.get_world_size() > 1:  # the other ranks would wait for this one
                raise
            (folder / f"{name}-1.error").write_text(traceback.format_exc())
            continue
        assert policy.kernels.report.get("layers") == sys.argv[3] or not sys.argv[3]
        found |= drifts(policy) if name == "plain" else {}
        if dist.get_rank() == 0:
            save_file(found, folder / f"{name}-{dist.get_world_size()}.safetensors")
    assert expected_calls == megatron_vendors.CALLS
    dist.barrier()


die_with_parent()  # a test that runs out of time kills only torchrun
run_worker(main)
