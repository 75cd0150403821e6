"""From one prompt to one group of scored answers. Begin with `rollout.py`."""
