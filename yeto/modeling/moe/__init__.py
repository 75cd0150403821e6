"""Routers and experts. Begin with `experts.py`."""
