"""Attention over many sequences in one unpadded row, registered with transformers.

The caller passes `attend=` to the model, and so decides what each token sees: a packed row here, a cache in the engine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from yeto.errors import YetoError

_DENSE_TOKENS = 256
"""Up to here, one masked product over a tree is quicker than one for each branch."""
_PLAIN_SCORES = 1 << 16
"""Beyond this, a head's scores take too much memory to keep."""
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


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """Without a mask, it is causal. On a processor, two plain BF16 products are twice as quick as the fused kernel."""
    if (
        mask is None
        or not query.is_cpu
        or query.dtype != torch.bfloat16
        or query.shape[2] * key.shape[2] > _PLAIN_SCORES
    ):
        return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    return scores.masked_fill_(~mask, -torch.inf).softmax(-1) @ value


class _Tree:
    """A prompt and its branches. A branch sees the prompt and itself."""

    def __init__(self, prompt: int, branches: Sequence[int], device: torch.device) -> None:
        self.prompt = prompt
        self.branches = [length for length in branches if length]
        places = [*range(prompt), *(prompt + at for length in self.branches for at in range(length))]
        self.positions = torch.tensor(places, device=device)

    def _visible(self, queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> torch.Tensor:
        distance = queries[:, None] - keys
        return distance >= 0 if window is None else (distance >= 0) & (distance < window)

    def mask(self, window: int | None) -> torch.Tensor | None:
        """Of the whole tree if it is small or has one branch, and otherwise of its longest branch."""
        if len(self.branches) < 2:
            plain = window is None or len(self.positions) <= window
            return None if plain else self._visible(self.positions, self.positions, window)
        if len(self.positions) > _DENSE_TOKENS:
            longest = torch.arange(self.prompt + max(self.branches), device=self.positions.device)
            return self._visible(longest, longest, window)
        owners = [0] * self.prompt + [at for at, length in enumerate(self.branches, 1) for _ in range(length)]
        owner = torch.tensor(owners, device=self.positions.device)
        return self._visible(self.positions, self.positions, window) & ((owner == 0) | (owner[:, None] == owner))

    def attend(
        self, states: Sequence[torch.Tensor], mask: torch.Tensor | None, scale: float | None
    ) -> list[torch.Tensor]:
        if mask is None or len(mask) == len(self.positions):
            query, key, value = states
            return [attention(query, key, value, mask, scale)]
        (query, *queries), (key, *keys), (value, *values) = (
            state.split([self.prompt, *self.branches], dim=2) for state in states
        )
        outputs = [attention(query, key, value, mask[: self.prompt, : self.prompt], scale)]
        for length, own_query, own_key, own_value in zip(self.branches, queries, keys, values, strict=True):
            end = self.prompt + length
            seen = torch.cat([key, own_key], dim=2), torch.cat([value, own_value], dim=2)
            outputs.append(attention(own_query, *seen, mask[self.prompt : end, :end], scale))
        return outputs


class PackedRow:
    """Trees side by side, each given as its prompt's length and its branches' lengths."""

    def __init__(self, trees: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        self._trees = [_Tree(prompt, branches, device) for prompt, branches in trees]
        self.lengths = [len(tree.positions) for tree in self._trees]
        self.positions = torch.cat([tree.positions for tree in self._trees])[None]
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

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
            self._masks[window] = [tree.mask(window) for tree in self._trees]
        # Fused kernels on cards take a mask or grouped heads, but not both.
        key, value = (state.repeat_interleave(query.shape[1] // state.shape[1], dim=1) for state in (key, value))
        states = zip(*(state.split(self.lengths, dim=2) for state in (query, key, value)), strict=True)
        parts = zip(self._trees, states, self._masks[window], strict=True)
        return torch.cat(
            [output for tree, tree_states, mask in parts for output in tree.attend(tree_states, mask, scale)], dim=2
        )
