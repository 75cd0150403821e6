"""The samplers' replicas, and their engines' commands. Begin with `engines.py`."""
