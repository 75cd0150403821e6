"""Keeps a reward or a tool from taking its node's memory."""

import contextlib
import os
import resource
from pathlib import Path

from yeto.processes import usable_memory

MEMORY_VARIABLE = "YETO_FUNCTION_MEMORY_GIB"
_DEFAULT_SHARE = 0.25


def limit_own_memory() -> float:
    """Limit the memory of this process, and of each that it starts. Returns the limit in GiB, or 0 for none."""
    # If many of them together fill the node, the kernel ends one of these, and no engine or trainer.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    setting = os.environ.get(MEMORY_VARIABLE)
    limit = int(float(setting) * 2**30 if setting else usable_memory() * _DEFAULT_SHARE)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    if limit:  # not the address space, of which runtimes reserve far more than they use
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return limit / 2**30
