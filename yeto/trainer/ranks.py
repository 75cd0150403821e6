"""How the trainer's ranks are grouped."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from yeto.config.job import Trainer
from yeto.modeling.devices import Device


def _chunk(rows: int, chunks: int, number: int) -> range:
    """As FSDP cuts them. The last chunks may get fewer rows, or none."""
    size = -(-rows // chunks)
    return range(min(number * size, rows), min((number + 1) * size, rows))


class Ranks:
    """Neighbouring ranks share a copy of the model, and nearer ones a layer's experts and a micro-batch."""

    def __init__(self, device: Device, settings: Trainer) -> None:
        self.device = device
        self.world = dist.get_world_size()
        self.rank = dist.get_rank()
        self.shards = min(settings.shard_ranks or self.world, self.world)
        """The ranks that share one copy of the model."""
        self.copies = self.world // self.shards
        self.sequence = settings.sequence_parallel
        self.experts = settings.expert_parallel or 1
        """The ranks among which a layer's experts are divided."""
        kind = device.place.type
        if self.copies > 1:
            self.mesh = init_device_mesh(kind, (self.copies, self.shards), mesh_dim_names=("copy", "shard"))
        else:
            self.mesh = init_device_mesh(kind, (self.world,), mesh_dim_names=("shard",))
        self.shard_group = self.mesh.get_group("shard")
        self.sequence_group = dist.new_subgroups(self.sequence)[0] if self.sequence > 1 else None

        self.expert_group = None
        self.expert_mesh = self.mesh
        """The ranks that hold the same experts."""
        if self.experts > 1:
            sizes = (self.copies, self.shards // self.experts, self.experts)
            grid = init_device_mesh(kind, sizes, mesh_dim_names=("copy", "holder", "expert"))
            self.expert_group = grid.get_group("expert")
            self.expert_mesh = grid["copy", "holder"] if self.copies > 1 else grid["holder"]

    def rows_of(self, rank: int, rows: int, *, of_experts: bool = False) -> range:
        """A rank's rows of a parameter. Experts' rows are first divided between their ranks, and then sharded."""
        groups = self.experts if of_experts else 1
        holder, group = divmod(rank % self.shards, groups)
        first = group * rows // groups
        chunk = _chunk(rows // groups, self.shards // groups, holder)
        return range(first + chunk.start, first + chunk.stop)

    def own_rows(self, rows: int, *, of_experts: bool = False) -> range:
        return self.rows_of(self.rank, rows, of_experts=of_experts)

    def gather_rows(self, shard: torch.Tensor, rows: int) -> torch.Tensor:
        """The whole of a tensor that is not the experts', on every rank. All-gather works on every backend."""
        if self.shards == 1:
            return shard
        whole = shard.new_empty(self.shards, -(-rows // self.shards), *shard.shape[1:])
        padded = torch.zeros_like(whole[0])
        padded[: len(shard)] = shard
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        all_gather(whole.flatten(0, 1), padded, group=self.shard_group)
        return whole.flatten(0, 1)[:rows]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, in FP32, since HCCL has no FP64."""
        summed = values.detach().to(self.device.place, torch.float32, copy=True)
        dist.all_reduce(summed)
        return summed

    def largest(self, value: float) -> float:
        values = torch.tensor(value, dtype=torch.float32)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.item()
