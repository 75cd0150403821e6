"""Keys and values of the running sequences, a row each, kept compact so that a step reads no dead row."""

import torch

from yeto.modeling.attention.packed import Attend, PackedRow, attention

_LENGTH_STEP = 16


class KeyValueCache:
    def __init__(self) -> None:
        self._layers: dict[int, list[torch.Tensor]] = {}
        self._rows = self._length = 0

    def reserve(self, rows: int, length: int) -> None:
        """Make room for the longest running sequence, of `length`. Attention reads whole rows, which avoids a copy."""
        length = -(-length // _LENGTH_STEP) * _LENGTH_STEP
        if rows > self._rows or length != self._length:
            kept = min(self._length, length)
            self._rows = rows
            self._length = length
            for pair in self._layers.values():
                for position, old in enumerate(pair):
                    pair[position] = self._empty_like(old)
                    pair[position][: len(old), :, :kept] = old[:rows, :, :kept]

    def _empty_like(self, states: torch.Tensor) -> torch.Tensor:
        return states.new_zeros(self._rows, states.shape[1], self._length, states.shape[3])

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        for pair in self._layers.values():
            for states in pair:
                states[targets, :, :length] = states[sources, :, :length]

    def filling(self, row: PackedRow, rows: list[range]) -> Attend:
        """Attention over packed prompts, which also copies each prompt's states to its answers' rows."""

        def attend(
            layer: int,
            query: torch.Tensor,
            key: torch.Tensor,
            value: torch.Tensor,
            scale: float | None,
            window: int | None,
        ) -> torch.Tensor:
            if layer not in self._layers:
                self._layers[layer] = [self._empty_like(key), self._empty_like(value)]
            for cached, new in zip(self._layers[layer], (key, value), strict=True):
                for answer_rows, prompt in zip(rows, new.split(row.lengths, dim=2), strict=True):
                    cached[answer_rows.start : answer_rows.stop, :, : prompt.shape[2]] = prompt
            return row(layer, query, key, value, scale, window)

        return attend

    def extending(self, positions: torch.Tensor) -> Attend:
        """Attention for one new token in each of the first rows, at `positions`."""
        count = len(positions)
        length = self._length
        rows = torch.arange(count, device=positions.device)
        distance = (positions[:, None] - torch.arange(length, device=positions.device))[:, None, None]
        causal = distance >= 0

        def attend(
            layer: int,
            query: torch.Tensor,
            key: torch.Tensor,
            value: torch.Tensor,
            scale: float | None,
            window: int | None,
        ) -> torch.Tensor:
            keys, values = self._layers[layer]
            keys[rows, :, positions] = key[:, :, 0]
            values[rows, :, positions] = value[:, :, 0]
            # Heads that share keys go in as several queries of one head, so the cache is never repeated.
            grouped = query.reshape(count, keys.shape[1], -1, query.shape[3])
            mask = causal if window is None else causal & (distance < window)
            output = attention(grouped, keys[:count], values[:count], mask, scale)
            return output.reshape(count, query.shape[1], 1, -1)

        return attend
