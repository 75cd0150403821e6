"""Runs a module's own forward pass with some of its attributes replaced, which makes a pure function of it."""

from collections.abc import Callable
from typing import Any

import torch


class Shell:
    """Stands for a module as `self`."""

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        self._module = module
        self._replaced = replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


def own_forward(module: Any, replaced: dict[str, Any], *inputs: Any, **options: Any) -> Any:
    return type(module).forward(Shell(module, replaced), *inputs, **options)


def kind_of(module: Any) -> tuple[Any, ...]:
    """Modules of one kind compute the same function of their inputs and parameters, and so share their kernels."""
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    settings.pop("layer_idx", None)
    return type(module), repr(module), tuple(settings.items())


def drawn(*shape: int, seed: int) -> torch.Tensor:
    """Values to try a module on. They are in BF16, so that a cast shows, and large enough to meet a clamp."""
    return 20 * torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").bfloat16()


@torch.no_grad()
def agree(first: Callable[[], torch.Tensor], second: Callable[[], torch.Tensor]) -> bool:
    try:
        found = first()
        expected = second()
        return found.dtype == expected.dtype and torch.equal(found, expected)
    except Exception:  # a model's code may raise anything on inputs that it does not expect
        return False
