"""The command line: a thin layer over `yeto.api` that reads flags and prints results.

Begin with `main.py`, which lists the commands. `views.py` words their results.
"""
