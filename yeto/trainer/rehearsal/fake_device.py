"""A card that computes nothing, and a process group whose collectives return at once."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

DEVICE_TYPE = "card"


class _Idle:
    """A stream or an event."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _do_nothing(self, *_: Any) -> None:
        pass

    wait = wait_stream = wait_event = record = synchronize = _do_nothing

    def record_event(self) -> "_Idle":
        return _Idle()


class _Backend(_DummyBackendModule):
    """What FSDP2, the device mesh and recomputation ask of a device's module."""

    Stream = Event = current_stream = _Idle

    def set_device(self, _: Any) -> None:
        pass

    def stream(self, _: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16]


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> torch.Tensor:
    """On a device that it does not know, torch would take the unfused path and keep every score."""
    key, value = (state.expand(-1, query.shape[1], -1, -1) if state.shape[1] == 1 else state for state in (key, value))
    if key.shape[1] != query.shape[1]:
        key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], dim=1) for state in (key, value))
    outputs = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True, 0.0, is_causal)
    output: torch.Tensor = outputs[0]
    return output


def start_fake_island(ranks: int, rank: int = 0) -> torch.device:
    """Make this process one of `ranks` ranks. It cannot be undone."""
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, _Backend())
    # fully_shard makes an empty placeholder on the device, before there are fake tensors.
    torch.library.impl("aten::empty.memory_format", "PrivateUse1", lambda size, **_: torch.empty(size, device="meta"))
    torch.library.impl("aten::scaled_dot_product_attention", "AutogradPrivateUse1", _fused_attention)
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor would allocate on the device before it is faked
    dist.Backend.register_backend("fake", dist.Backend._plugins["FAKE"].creator_fn, True, ["cpu", DEVICE_TYPE])
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    return torch.device(DEVICE_TYPE, 0)
