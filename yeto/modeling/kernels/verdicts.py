"""The rule by which a fast call is taken: it must be right on this node, and where that is asked, the quickest."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

PLAIN = "plain torch"


class Candidate(NamedTuple):
    name: str
    error: Callable[[], float]
    """Gives its relative error against the plain path."""
    seconds: Callable[[], float]


def choose(
    candidates: Iterable[Candidate], tolerance: float, plain_seconds: Callable[[], float] | None
) -> tuple[str | None, str]:
    """The name of the call to take, or None, and a line that says why each other one was not taken.

    Without `plain_seconds` nothing is timed, and the first right call is taken.
    """
    objections = {}
    times = {}
    for candidate in candidates:
        try:
            error = candidate.error()
            if error <= tolerance:
                times[candidate.name] = candidate.seconds() if plain_seconds else 0
            else:
                objections[candidate.name] = f"its results are off by {error:.2g}"
        except Exception as failure:  # a vendor's library or a compiler may be absent, or raise anything
            first_line = str(failure).strip().partition("\n")[0]
            objections[candidate.name] = f"{type(failure).__name__}: {first_line[:120]}"
        if times and not plain_seconds:
            break

    plain_s = plain_seconds() if plain_seconds and times else math.inf
    taken = min((name for name in times if times[name] < plain_s), key=times.__getitem__, default=None)
    best_s = times[taken] if taken else plain_s
    objections |= {name: f"it takes {times[name] / best_s:.2f} times as long" for name in times if name != taken}
    reasons = "; ".join(f"not {name}: {objection}" for name, objection in objections.items())
    return taken, f"{taken or PLAIN} ({reasons})" if reasons else taken or PLAIN
