"""The run's one order of decisions.

Begin with `entries.py`. `journal.py` reads and appends them, and `state.py` folds them into the run's state.
"""
