"""The order of a run's rows when its sources have weights. It is a pure function of a prompt's number."""

import functools
from collections.abc import Sequence

from yeto.exchange.journal.entries import SourceShare
from yeto.exchange.prompts import place_of

_PERIOD = 10_000
"""About the number of prompts after which the order of the sources repeats. Each source gets at least one."""


@functools.lru_cache(2)
def _schedule(weights: tuple[float, ...]) -> tuple[list[tuple[int, int]], list[int]]:
    """For each prompt of a period, its source and that source's draws before it. And each source's draws in all."""
    draws = [max(1, round(_PERIOD * weight / sum(weights))) for weight in weights]
    slots = [(source, draw) for source, count in enumerate(draws) for draw in range(count)]
    # Each source's draws are spread evenly, so that every step has about the right shares.
    return sorted(slots, key=lambda slot: (slot[1] + 0.5) / draws[slot[0]]), draws


def place_in_data_mix(prompt: int, sources: Sequence[SourceShare], seed: int | None) -> tuple[int, int]:
    """As `place_of`. Each source goes through its own rows, in epochs of its own."""
    slots, draws = _schedule(tuple(share.weight for share in sources))
    period, position = divmod(prompt, len(slots))
    source, draw = slots[position]
    own_seed = None if seed is None else seed + source
    epoch, row = place_of(period * draws[source] + draw, sources[source].rows, own_seed)
    return epoch, sum(share.rows for share in sources[:source]) + row
