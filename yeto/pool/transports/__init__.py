"""The ways in which the launcher runs a script on a node. Begin with `base.py`."""
