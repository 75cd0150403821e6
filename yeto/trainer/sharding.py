"""FSDP2, applied to a model from outside."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from yeto.config.job import Trainer
from yeto.modeling.devices import HOST, Device
from yeto.modeling.experts import routers


class Ranks:
    """Neighbouring ranks share a copy of the model, and nearer ones a micro-batch."""

    def __init__(self, device: Device, settings: Trainer) -> None:
        self.device = device
        self.world = dist.get_world_size()
        self.rank = dist.get_rank()
        self.shards = min(settings.shard_ranks or self.world, self.world)
        self.sequence = settings.sequence_parallel
        kind = device.place.type
        self.copies = self.world // self.shards
        if self.copies > 1:
            self.mesh = init_device_mesh(kind, (self.copies, self.shards), mesh_dim_names=("copy", "shard"))
        else:
            self.mesh = init_device_mesh(kind, (self.world,), mesh_dim_names=("shard",))
        self._shard_group = self.mesh.get_group("shard")
        self.sequence_group = dist.new_subgroups(self.sequence)[0] if self.sequence > 1 else None

    def own_rows(self, rows: int) -> range:
        """As FSDP deals them: the last ranks may get fewer, or none."""
        each = -(-rows // self.shards)
        first = self.rank % self.shards * each
        return range(min(first, rows), min(first + each, rows))

    def gather_rows(self, shard: torch.Tensor, rows: int) -> torch.Tensor:
        """The whole tensor, on every rank. Unlike gather, all-gather works on every backend."""
        if self.shards == 1:
            return shard
        whole = shard.new_empty(self.shards, -(-rows // self.shards), *shard.shape[1:])
        padded = torch.zeros_like(whole[0])
        padded[: len(shard)] = shard
        dist.all_gather(list(whole), padded, group=self._shard_group)
        return whole.flatten(0, 1)[:rows]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, in FP32, since HCCL has no FP64."""
        summed = values.detach().to(self.device.place, torch.float32, copy=True)
        dist.all_reduce(summed)
        return summed


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    return list(model.get_decoder().layers)


def shard_by_layer(root: torch.nn.Module, model: Any, ranks: Ranks, settings: Trainer) -> None:
    """Along the first dimension: a row's scale needs the whole row. Then the shards get memory, and no values yet."""
    offload = settings.offload == "full"
    widens = settings.reduce_dtype == "fp32" and ranks.world > 1
    # Rotary tables keep the dtype that the model gave them.
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float32 if widens else None, cast_forward_inputs=False)
    placement = CPUOffloadPolicy(pin_memory=not ranks.device.is_host) if offload else OffloadPolicy()
    # A unit has one dtype, so each router is its own. A vision tower stays in the root, as not every pass uses it.
    for unit in [*routers(model), *decoder_layers(model), root]:
        sharded = fully_shard(unit, mesh=ranks.mesh, mp_policy=precision, offload_policy=placement)
        if ranks.device.is_host and ranks.world > 1:  # asked for a mean, torch 2.8's gloo gives the sum
            sharded.set_force_sum_reduction_for_comms(True)
    buffers = dict(model.named_buffers())
    root.to_empty(device=HOST if offload else ranks.device.place)
    for name, buffer in model.named_buffers():
        buffer.data = buffers[name].to(ranks.device.place)
