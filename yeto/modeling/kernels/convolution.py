"""The short causal convolution before linear attention, with its SiLU."""

import importlib
from collections.abc import Callable

import torch
from torch.nn.functional import conv1d, silu

from yeto.modeling.attention.rows import Boundaries

Convolution = Callable[[torch.Tensor, torch.Tensor, Boundaries], torch.Tensor]
"""From values [tokens, channels] and a weight [channels, width].

The outputs of each sequence's first `width - 1` tokens are thrown away.
"""


def plain_convolution(values: torch.Tensor, weight: torch.Tensor, boundaries: Boundaries) -> torch.Tensor:
    """Ignores the boundaries, since only the outputs that are thrown away reach across one."""
    channels, width = weight.shape
    mixed = conv1d(values.to(weight.dtype).T[None], weight[:, None], padding=width - 1, groups=channels)
    return silu(mixed[0, :, : len(values)]).T.to(values.dtype)


def fla_convolution(module: str, values: torch.Tensor, weight: torch.Tensor, boundaries: Boundaries) -> torch.Tensor:
    """`module` is where this version of fla has the call."""
    convolve = importlib.import_module(module).causal_conv1d
    mixed: torch.Tensor = convolve(x=values[None], weight=weight, activation="silu", cu_seqlens=boundaries.offsets)[0]
    return mixed.squeeze(0)
