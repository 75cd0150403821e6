"""Answers an operator from its last result for the same shapes.

Layers and blocks repeat, and torch's own cache for fake tensors takes most of a millisecond for each operator.
"""

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

_META = torch.device("meta")
_PLAIN_VALUES = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _NotCacheable(Exception):
    pass


def _describe(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    if isinstance(value, _PLAIN_VALUES):
        return type(value), value
    raise _NotCacheable


class _Result(NamedTuple):
    description: Any
    is_first_argument: bool
    is_view: bool

    def rebuild(self, first: Any, fake_mode: Any) -> torch.Tensor:
        if self.is_first_argument:
            same: torch.Tensor = first
            return same
        shape, strides, offset, dtype, device = self.description
        with torch._C._DisableTorchDispatch():
            if self.is_view:
                shell = torch.empty(0, dtype=dtype, device=_META).set_(first.untyped_storage(), offset, shape, strides)
            else:
                shell = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
            return FakeTensor(fake_mode, shell, device)


class ShapeCache:
    def __init__(self) -> None:
        self._results: dict[Any, tuple[_Result, Any]] = {}

    def call(self, operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
        try:
            key = (operator, _describe(arguments), tuple(options), _describe(tuple(options.values())))
        except _NotCacheable:
            return operator(*arguments, **options)
        first = arguments[0] if arguments else None
        storage = first.untyped_storage() if isinstance(first, FakeTensor) else None
        if storage is not None and not storage.nbytes():  # a view would make a freed storage grow again
            return operator(*arguments, **options)
        if key in self._results:
            known, fake_mode = self._results[key]
            return known.rebuild(first, fake_mode)

        result = operator(*arguments, **options)
        changes_shapes = torch.Tag.inplace_view in operator.tags or "out" in options
        if isinstance(result, FakeTensor) and not changes_shapes:
            is_view = result.untyped_storage() is storage
            self._results[key] = (_Result(_describe(result), result is first, is_view), result.fake_mode)
        return result
