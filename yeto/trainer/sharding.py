"""FSDP2, applied to a model from outside."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from yeto.modeling.devices import Device


def shard_by_layer(model: Any, device: Device) -> None:
    """Along the first dimension: a row's scale needs the whole row. Then the shards get memory, and no values yet."""
    mesh = init_device_mesh(device.place.type, (dist.get_world_size(),))
    # Rotary tables keep the dtype that the model gave them.
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision)
    buffers = dict(model.named_buffers())
    model.to_empty(device=device.place)
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])


def rows_per_rank(rows: int) -> int:
    """As FSDP deals them: the last ranks may get fewer, or none."""
    return -(-rows // dist.get_world_size())


def gather_rows(shard: torch.Tensor, rows: int) -> torch.Tensor:
    """The whole tensor, on every rank. Unlike gather, all-gather works on every backend."""
    if dist.get_world_size() == 1:
        return shard
    padded = shard.new_zeros(rows_per_rank(rows), *shard.shape[1:])
    padded[: len(shard)] = shard
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    return torch.cat(parts)[:rows]
