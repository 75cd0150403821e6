"""Attention over many sequences in one unpadded row, registered with transformers.

The caller passes `attend=` to the model, and so decides what each token sees: a packed row here, a cache in the engine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from yeto.errors import YetoError

Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float | None, int | None], torch.Tensor]
"""From the layer, query, key and value [batch, heads, tokens, size], scale and sliding window, to the output."""


def attention_forward(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise YetoError(f"{type(module).__name__} has its own mask, soft cap or sinks, which yeto does not compute.")
    output = options["attend"](
        module.layer_idx, query, key, value, options.get("scaling"), options.get("sliding_window")
    )
    return output.transpose(1, 2), None


class PackedRow:
    """Trees side by side. Each is a prompt's length and its branches' lengths; a branch sees the prompt and itself."""

    def __init__(self, trees: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        self.lengths = [prompt + sum(branches) for prompt, branches in trees]
        self._positions = [
            torch.tensor([*range(prompt), *(prompt + at for length in branches for at in range(length))], device=device)
            for prompt, branches in trees
        ]
        self._branches = [
            torch.tensor(
                [0] * prompt + [at for at, length in enumerate(branches, 1) for _ in range(length)], device=device
            )
            if len(branches) > 1
            else None
            for prompt, branches in trees
        ]
        self.positions = torch.cat(self._positions)[None]
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

    @staticmethod
    def _mask(positions: torch.Tensor, branches: torch.Tensor | None, window: int | None) -> torch.Tensor | None:
        if branches is None and (window is None or len(positions) <= window):
            return None
        distance = positions[:, None] - positions
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        return visible if branches is None else visible & ((branches == 0) | (branches[:, None] == branches))

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        if window not in self._masks:
            self._masks[window] = [
                self._mask(*tree, window) for tree in zip(self._positions, self._branches, strict=True)
            ]
        # Fused kernels on cards take a mask or grouped heads, but not both.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        parts = zip(
            *(each.split(self.lengths, dim=2) for each in (query, key, value)), self._masks[window], strict=True
        )
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale) for q, k, v, mask in parts
        ]
        return torch.cat(outputs, dim=2)
