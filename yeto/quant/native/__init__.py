"""The grid in machine code. Begin with `kernel.py`."""
