"""How the trainer's ranks are grouped."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from yeto.config.job import Trainer
from yeto.modeling.devices import Device


class Ranks:
    """Neighbouring ranks share a copy of the model, and nearer ones a micro-batch."""

    def __init__(self, device: Device, settings: Trainer) -> None:
        self.device = device
        self.world = dist.get_world_size()
        self.rank = dist.get_rank()
        self.shards = min(settings.shard_ranks or self.world, self.world)
        """The ranks that share one copy of the model."""
        self.copies = self.world // self.shards
        self.sequence = settings.sequence_parallel
        kind = device.place.type
        if self.copies > 1:
            self.mesh = init_device_mesh(kind, (self.copies, self.shards), mesh_dim_names=("copy", "shard"))
        else:
            self.mesh = init_device_mesh(kind, (self.world,), mesh_dim_names=("shard",))
        self._shard_group = self.mesh.get_group("shard")
        self.sequence_group = dist.new_subgroups(self.sequence)[0] if self.sequence > 1 else None

    def own_rows(self, rows: int) -> range:
        """This rank's rows of a parameter, as FSDP assigns them. The last ranks may get fewer, or none."""
        rows_per_rank = -(-rows // self.shards)
        first = self.rank % self.shards * rows_per_rank
        return range(min(first, rows), min(first + rows_per_rank, rows))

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
