"""The trainer's layout, memory and time. Begin with `memory_fit.py`, which searches the layouts."""
