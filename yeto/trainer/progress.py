"""Signs of life for the agent's hang watch."""

import time
from collections.abc import Callable

_INTERVAL_S = 0.2


def throttled(report_progress: Callable[[], object]) -> Callable[[], None]:
    """For callers that report each layer and each tensor, since every report touches a file."""
    last_report = 0.0

    def report() -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _INTERVAL_S:
            last_report = time.monotonic()
            report_progress()

    return report
