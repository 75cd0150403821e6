"""What only the first rank has, on every rank."""

from typing import Any, TypeVar

import torch.distributed as dist

from yeto.modeling.devices import HOST

ValueT = TypeVar("ValueT")


def broadcast(value: ValueT) -> ValueT:
    box: list[Any] = [value]
    dist.broadcast_object_list(box, src=0, device=HOST)
    received: ValueT = box[0]
    return received


def scatter(values: list[ValueT]) -> ValueT:
    """One for each rank. The other ranks pass an empty list."""
    if dist.get_world_size() == 1:
        return values[0]
    box: list[Any] = [None]
    dist.scatter_object_list(box, values or None, src=0)
    received: ValueT = box[0]
    return received
