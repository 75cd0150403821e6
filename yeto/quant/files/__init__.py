"""Reading checkpoints, whatever their encoding. Begin with `checkpoint.py`."""
