"""Checkpoints by their names on a hub. Begin with `download.py`."""
