"""FSDP2, applied to a model from outside."""

from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from yeto.config.job import Trainer
from yeto.modeling.devices import HOST
from yeto.modeling.experts import routers
from yeto.trainer.ranks import Ranks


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
