"""The one place that knows how torch reaches each family's devices."""

import os
import resource
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from yeto.hardware.catalog import TORCH_DEVICE, Family
from yeto.hardware.processor import computes_in_bf16
from yeto.modeling.kernels import Kernels

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}
# Above HCCL_EXEC_TIMEOUT's default of 1836 s, so that the vendor's own fault log is written first.
COLLECTIVE_TIMEOUT = timedelta(seconds=2400)
_TIMED_TRIES = 6


@dataclass(frozen=True)
class Device:
    place: torch.device
    compute_dtype: torch.dtype
    kernels: Kernels | None = None
    """The kernels to use without a trial. Otherwise `kernels.selection` finds them."""

    @classmethod
    def of(cls, family: Family, index: int = 0) -> "Device":
        kind = TORCH_DEVICE[family]
        if kind == "cpu":
            return cls(torch.device("cpu"), torch.bfloat16 if computes_in_bf16() else torch.float32)
        if kind == "npu":
            import torch_npu  # noqa: F401  (it registers the device)
        getattr(torch, kind).set_device(index)
        return cls(torch.device(kind, index), torch.bfloat16)

    @property
    def is_host(self) -> bool:
        return self.place.type == "cpu"

    def aside(self) -> AbstractContextManager[object]:
        """For copies that must not queue behind a collective which will never end."""
        module = getattr(torch, self.place.type)
        stream: AbstractContextManager[object] = module.stream(module.Stream(self.place))
        return stream

    def seconds(self, work: Callable[[], object]) -> float:
        """The shortest of a few tries, so that neither warming up nor a neighbour counts."""
        synchronize = getattr(torch, self.place.type).synchronize
        times = []
        for _ in range(_TIMED_TRIES):
            synchronize()
            started = time.perf_counter()
            work()
            synchronize()
            times.append(time.perf_counter() - started)
        return min(times)

    def measure_flops(self) -> float:
        """The rate of a large product, for a card whose maker states none."""
        size = 1024 if self.is_host else 8192
        matrix = torch.ones(size, size, dtype=self.compute_dtype, device=self.place)
        return 2 * size**3 / self.seconds(lambda: matrix @ matrix)

    def peak_memory(self) -> int:
        """The most bytes that this process has held: on its card since the last call, or on the host since it began."""
        if self.is_host:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        module = getattr(torch, self.place.type)
        peak: int = module.max_memory_allocated(self.place)
        module.reset_peak_memory_stats(self.place)
        return peak

    def release_cached_memory(self) -> None:
        """Give the card back what torch keeps of freed tensors."""
        if not self.is_host:
            module = getattr(torch, self.place.type)
            module.synchronize()
            module.empty_cache()

    def profiler(self) -> Any:
        """A context that records operators and kernels, and then has `export_chrome_trace`."""
        if self.place.type == "npu":
            import torch_npu

            return torch_npu.profiler.profile()
        return torch.profiler.profile()


HOST = torch.device("cpu")


def join_island(family: Family) -> Device:
    """In a process that torchrun started."""
    device = Device.of(family, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(_BACKENDS[device.place.type], timeout=COLLECTIVE_TIMEOUT)
    # Ranks gather each other's weights, so an island of unlike processors must settle on one precision.
    in_fp32 = torch.tensor(int(device.compute_dtype == torch.float32))
    dist.all_reduce(in_fp32)
    return Device(device.place, torch.float32) if in_fp32 else device
