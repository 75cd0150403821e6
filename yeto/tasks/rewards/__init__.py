"""The built-in rewards, and the choice of a reward for each row. Begin with `dispatch.py`."""
