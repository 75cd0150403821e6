"""All that megatron-core needs to run where there is no card. Only Megatron's own modules see the changes."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

_USED_MODULES = ("models.gpt.gpt_layer_specs", "pipeline_parallel.schedules", "transformer.multi_latent_attention")


class _WithoutTriton(MetaPathFinder, Loader):
    """Later releases import Triton kernels that they do not use here, and a processor's torch comes without Triton."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.core.") else None
        if spec and spec.origin and b"\nimport triton\n" in Path(spec.origin).read_bytes():
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(getattr, mock.Mock())


class _NoStream:
    """Or an event. The host does everything in order."""

    def _return_at_once(self, *_: Any) -> None:
        pass

    wait_stream = synchronize = _return_at_once

    def record_event(self) -> "_NoStream":
        return self


class _Overlay(ModuleType):
    """A module with some names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _torch_without_cuda(place: torch.device) -> ModuleType:
    def elsewhere(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(*arguments: Any, **options: Any) -> torch.Tensor:
            if options.get("device") == "cuda":
                options["device"] = place
            return create(*arguments, **options)

        return call

    stream = _NoStream()
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: place,
        synchronize=lambda: None,
        is_current_stream_capturing=lambda: False,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda _: contextlib.nullcontext(),
    )
    return _Overlay(torch, cuda=cuda, zeros=elsewhere(torch.zeros))


def _as_numbers(values: Any, as_numpy: bool = False, **_: Any) -> Any:
    """Megatron makes numbers of an all-to-all's sizes only on their way from a card."""
    return values.numpy() if as_numpy and torch.is_tensor(values) else values


def apply_shims(place: torch.device) -> None:
    assert place.type not in ("cuda", "npu")
    if not importlib.util.find_spec("triton"):
        sys.meta_path.insert(0, _WithoutTriton())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each card library that is absent
        for name in _USED_MODULES:
            importlib.import_module(f"megatron.core.{name}")
    overlay = _torch_without_cuda(place)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.") and "torch" in vars(module):
            vars(module)["torch"] = overlay
    vars(sys.modules["megatron.core.transformer.moe.token_dispatcher"])["maybe_move_tensor_to_cpu"] = _as_numbers
    torch.compiler.set_stance("force_eager")  # Megatron compiles its small fusions, which would need a C++ compiler
