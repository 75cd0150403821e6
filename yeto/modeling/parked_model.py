"""Moves a model off its card and back, so that another process can use the card meanwhile."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from yeto.modeling.devices import HOST, Device

MOVING = threading.Lock()
"""Held while tensors change their place. Another thread holds it to copy a `state` tensor."""


class Resident(NamedTuple):
    """What a model keeps between steps."""

    weights: Sequence[torch.Tensor] = ()
    """Other tensors may view their storage, so it is emptied and filled again. Nothing reads them meanwhile."""
    state: Sequence[torch.Tensor] = ()
    """Tensors that stay readable, on the host, for a checkpoint that is being written."""
    zeros: Sequence[torch.Tensor] = ()
    """Gradients, which need no copy."""


def _is_on_card(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def _storages(tensors: Sequence[torch.Tensor]) -> list[torch.UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors if _is_on_card(tensor) and tensor.numel())
    return list({storage.data_ptr(): storage for storage in storages}.values())


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Parking:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[object, torch.Tensor] = {}
        """Kept from turn to turn, since the first write to fresh memory is several times slower."""
        self._weights: list[tuple[torch.UntypedStorage, torch.Tensor]] = []
        self._state: list[torch.Tensor] = []
        self._zeros: list[tuple[torch.UntypedStorage, int]] = []

    def _copy_to_host(self, place: object, tensor: torch.Tensor) -> torch.Tensor:
        key = (place, tensor.shape, tensor.dtype)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(tensor, device=HOST)
        return self._buffers[key].copy_(tensor)

    @torch.no_grad()
    def park(self, models: Sequence[Resident]) -> None:
        with MOVING:
            for storage in _storages([tensor for model in models for tensor in model.zeros]):
                self._zeros.append((storage, storage.nbytes()))
                storage.resize_(0)
            for number, storage in enumerate(_storages([tensor for model in models for tensor in model.weights])):
                self._weights.append((storage, self._copy_to_host(("weights", number), _as_bytes(storage))))
                storage.resize_(0)
            self._state = [tensor for model in models for tensor in model.state if _is_on_card(tensor)]
            for number, tensor in enumerate(self._state):
                tensor.data = self._copy_to_host(("state", number), tensor)
        self._device.release_cached_memory()

    @torch.no_grad()
    def restore(self) -> None:
        with MOVING:
            for storage, values in self._weights:
                storage.resize_(len(values))
                _as_bytes(storage).copy_(values)
            for tensor in self._state:
                tensor.data = tensor.to(self._device.place, copy=True)
            for storage, size in self._zeros:
                storage.resize_(size)
                _as_bytes(storage).zero_()
            self._weights = []
            self._state = []
            self._zeros = []
