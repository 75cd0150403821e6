"""A job from a launch script of verl's or siiRL's. The script is read, and never run.

`shell.py` and `words.py` follow it as bash would, `script.py` finds its launch, and `conversion.py` carries the
launch's overrides over to a job. Begin with `report.py`, which calls them in that order.
"""
