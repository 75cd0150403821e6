"""What holds and trains the model. The journal, grants and releases stay outside, so every back end shares them.

Begin with `base.py`, which says what the loop asks of a back end.
"""
