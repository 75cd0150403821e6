"""What the store says of a run, and what can be taken from it.

Each module serves a command. Begin with `status.py`, and with `export.py` for the trained weights.
"""
