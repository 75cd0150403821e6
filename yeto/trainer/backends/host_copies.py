"""Copies a release's blocks from the card to the host, while the card rounds and exchanges the next tensor."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from yeto.exchange.releases.blocks import as_bytes
from yeto.modeling.arrays import to_numpy
from yeto.modeling.devices import HOST, Device
from yeto.trainer.backends.base import Snapshot


def _copy(blocks: dict[int, torch.Tensor], snapshot: Snapshot) -> None:
    for number, values in blocks.items():
        snapshot[number] = as_bytes(to_numpy(values.to(HOST, copy=True)))


class HostCopier:
    """All copies are complete when its context ends. The card holds at most one tensor's blocks longer for them."""

    def __init__(self, device: Device, *, overlaps: bool) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1) if overlaps else None
        self._last: Future[None] | None = None

    def __enter__(self) -> "HostCopier":
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self._last:
            self._last.result()

    def copy(self, blocks: dict[int, torch.Tensor], snapshot: Snapshot) -> None:
        if not self._thread:
            _copy(blocks, snapshot)
            return
        ready = getattr(torch, self._device.place.type).Event()
        ready.record()
        self._wait()
        self._last = self._thread.submit(self._copy_when, ready, blocks, snapshot)

    def _copy_when(self, ready: Any, blocks: dict[int, torch.Tensor], snapshot: Snapshot) -> None:
        getattr(torch, self._device.place.type).set_device(self._device.place)  # each thread begins on the first card
        with self._device.aside():
            ready.synchronize()
            _copy(blocks, snapshot)
