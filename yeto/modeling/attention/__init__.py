"""Attention over many sequences in one unpadded row. Begin with `rows.py`, and then `packed.py`."""
