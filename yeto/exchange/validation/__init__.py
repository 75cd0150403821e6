"""Scores on held-out rows, and the step that they show to be best. Begin with `results.py`."""
