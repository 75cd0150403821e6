"""Environments: what answers the model between its turns, and pays it."""

LIBRARY_ROWS = 2000
"""Of a library that can make tasks without end, unless the option `size` says otherwise."""
