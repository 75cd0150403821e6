"""What passes through the store: the journal, rows, samples, releases, checkpoints and heartbeats.

Begin with `run.py`, which names a run's keys, and then `journal/`.
"""
