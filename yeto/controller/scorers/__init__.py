"""Models on other islands that add to a group before it is trained. Begin with `base.py`."""
