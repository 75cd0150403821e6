"""Environments: what answers the model between its turns, and rewards it.

Begin with `sessions.py`, the sampler's end. `host.py` is the process that holds the episodes.
"""

LIBRARY_ROWS = 2000
"""The rows of a library that can make tasks without end, unless the option `size` says otherwise."""
