"""Counts what would reach the card: live bytes, operators, arithmetic and traffic."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from yeto.modeling.devices import HOST
from yeto.trainer.rehearsal.fake_device import DEVICE_TYPE
from yeto.trainer.rehearsal.shape_cache import ShapeCache

PICOSECONDS = "picoseconds in "
"""In the counts, it precedes the name of each operator and kernel."""
_GATHERS = {"index_select", "embedding", "gather", "index"}
_FILLS = {"new_zeros", "zeros_like", "zero_", "fill_", "ones_like", "new_ones"}
_RENAMINGS = {"_unsafe_view", "detach"}


def _tensors(values: Any) -> list[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        return [values]
    return [tensor for value in values for tensor in _tensors(value)] if isinstance(values, list | tuple) else []


def _on_card(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "fake_device", HOST).type == DEVICE_TYPE


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Of those on the card. A broadcast tensor is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors if _on_card(tensor))


def _moved_bytes(name: str, arguments: Any, result: Any) -> int:
    read = _bytes(_tensors(arguments))
    written = _bytes(_tensors(result))
    if name in _GATHERS:  # it reads only the rows that it takes
        return 2 * written
    if name in _FILLS:
        return written
    if name == "index_add_":
        return 3 * _bytes([arguments[3]])
    return read if name == "copy_" else read + written


class Rates(NamedTuple):
    """The best that a card does, in operations and bytes a second."""

    products: float
    kernels: float
    """Of attention and the delta rule."""
    memory: float

    @classmethod
    def of(cls, peak_flops: float, memory_bytes_s: float | None) -> "Rates":
        """The shares of its stated peaks that an H100 reaches: 750 and 550 of 989 TFLOPS, and 3 of 3.35 TB/s."""
        as_h100 = peak_flops / 989e12
        return cls(750e12 * as_h100, 550e12 * as_h100, memory_bytes_s * 3 / 3.35 if memory_bytes_s else 3e12 * as_h100)


class Meter(TorchDispatchMode):
    def __init__(self, ranks_per_node: int, rates: Rates) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self.counts = Counter[str]()
        self.parts: dict[str, Counter[str]] = {}
        """The counts of the last time that each named part of the step ran."""
        self._ranks_per_node = ranks_per_node
        self._rates = rates
        self._live_bytes = 0
        self._sizes: dict[int, int] = {}
        self._cache = ShapeCache()
        self._watch_resizing()

    def _watch_resizing(self) -> None:
        """FSDP frees gathered weights by resizing their storage, which no operator shows."""
        resize = torch.UntypedStorage.resize_

        def watched(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            resize(storage, size)
            if id(storage) in self._sizes:
                self._note(storage)
            return storage

        torch.UntypedStorage.resize_ = watched  # type: ignore[method-assign, assignment]

    def _note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        size = storage.nbytes()
        self._live_bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _forget(self, key: int) -> None:
        self._live_bytes -= self._sizes.pop(key)

    def _count_collective(self, arguments: Any) -> None:
        size = max(tensor.nbytes for tensor in _tensors(arguments))
        boxed = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
        ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(boxed))
        if len(ranks) > 1:
            self.counts["collective_bytes"] += size
            own_node = dist.get_rank() // self._ranks_per_node
            elsewhere = sum(rank // self._ranks_per_node != own_node for rank in ranks)
            self.counts["inter_node_bytes"] += size * elsewhere // len(ranks)

    def count_handover(self, states: torch.Tensor, stage_size: int) -> None:
        """To the next stage or the one before. Of stages smaller than a node, only some end at a node's edge."""
        self.counts["collective_bytes"] += states.nbytes
        if dist.get_world_size() > self._ranks_per_node:
            self.counts["inter_node_bytes"] += (
                states.nbytes * min(stage_size, self._ranks_per_node) // self._ranks_per_node
            )

    def _count_work(self, name: str, flops: int, flops_a_second: float, moved_bytes: int) -> None:
        self.counts["flops"] += flops
        self.counts["memory_bytes"] += moved_bytes
        self.counts[PICOSECONDS + name] += round(1e12 * max(flops / flops_a_second, moved_bytes / self._rates.memory))

    def count_kernel(self, name: str, flops: int, touched: Iterable[torch.Tensor]) -> None:
        """One that reads or writes each of `touched` once."""
        self.counts["operators"] += 1
        self._count_work(name, flops, self._rates.kernels, _bytes(touched))

    @contextlib.contextmanager
    def counting(self, part: str) -> Iterator[None]:
        before = self.counts.copy()
        yield
        self.parts[part] = self.counts - before

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local shards
        if operator is torch.ops.prim.device.default:
            return arguments[0].fake_device
        if operator is torch.ops.aten._local_scalar_dense.default:
            return 1  # a norm, a count or a metric: a fake tensor has no value to read
        if operator is torch.ops.aten.is_pinned.default:
            return True
        options = options or {}
        if "pin_memory" in options:
            options["pin_memory"] = False
        result = self._cache.call(operator, arguments, options)
        if operator is torch.ops.aten.lift_fresh.default:
            result.constant = None  # or torch would try to compute with its value, on the card

        if operator.namespace == "c10d":
            self._count_collective(arguments)
            return result

        touched = _tensors(result) or _tensors(arguments[:1])
        on_card = list(filter(_on_card, touched))
        for tensor in on_card:
            self._note(tensor.untyped_storage())
        name = operator._opname
        if not on_card or operator.is_view or "empty" in name:
            return result
        self.counts["operators"] += 1
        flops = 0
        if operator in (torch.ops.aten._grouped_mm.default, torch.ops.aten.mm.dtype):
            flops = 2 * arguments[0].numel() * arguments[1].shape[-1]
        elif operator.overloadpacket in flop_registry:
            flops = flop_registry[operator.overloadpacket](*arguments, **options, out_val=result)
        if operator.namespace == "aten" and name not in _RENAMINGS:  # FSDP's own operators are part of its traffic
            self._count_work(name, flops, self._rates.products, _moved_bytes(name, arguments, result))
        return result
