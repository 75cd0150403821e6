"""MindSpeed, which patches Megatron for Ascend as it is imported."""

import importlib
import logging
import sys
from types import SimpleNamespace
from typing import Any


def _read_saved_tensors_once(function: Any) -> None:
    """Wrap a function whose backward pass reads its saved tensors twice, as recomputation allows one read."""
    backward = function.backward

    def with_tensors_read(ctx: Any, *gradients: Any) -> Any:
        return backward(SimpleNamespace(**vars(ctx), saved_tensors=ctx.saved_tensors), *gradients)

    function.backward = staticmethod(with_tensors_read)


def adapt_to_ascend(options: dict[str, Any]) -> frozenset[str]:
    """Patch Megatron, which must not have been imported. Returns the names of MindSpeed's own settings."""
    arguments = sys.argv
    root = logging.getLogger()
    handlers = list(root.handlers)
    level = root.level
    sys.argv = arguments[:1]  # it takes the command line for its own
    try:
        adaptor = importlib.import_module("mindspeed.megatron_adaptor")
        own_names = frozenset(vars(adaptor.get_mindspeed_args(get_defaults=True))) | {"use_flash_attn"}
        adaptor.repatch({"use_flash_attn": True} | options)
    finally:
        sys.argv = arguments
        # It also takes over the process's log, from which the agent reads why a trainer ended.
        root.handlers[:] = handlers
        root.setLevel(level)
    _read_saved_tensors_once(importlib.import_module("mindspeed.te.pytorch.module.grouped_linear").TEGroupedLinearGMM)
    return own_names
