"""An estimate of how long a sampler node needs for a new release."""

from typing import NamedTuple

_PATCH_GB_S = 2.0
"""A node's two passes over its files, from the page cache and on several cores."""
_LOAD_GB_S = 2.0
"""From the page cache to one card, with the engine's processing."""
_ENGINE_START_S = 120.0
_PROBE_S = 1.0


class WeightChange(NamedTuple):
    pause_s: float
    """For which each replica stands still."""
    release_s: float
    """Until the last replica serves it. They all change at once."""


def weight_change(file_bytes: int, cards_per_replica: int, *, restarts: bool) -> WeightChange:
    pause = file_bytes / cards_per_replica / (_LOAD_GB_S * 1e9) + _PROBE_S + _ENGINE_START_S * restarts
    return WeightChange(round(pause, 1), round(pause + file_bytes / (_PATCH_GB_S * 1e9), 1))
