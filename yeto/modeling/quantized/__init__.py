"""Computing on the grid, as an int8 or FP8 engine does. Begin with `grid.py`."""
