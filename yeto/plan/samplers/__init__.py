"""The plans of the workers that run engines, and the time that a release costs them. Begin with `engines.py`."""
