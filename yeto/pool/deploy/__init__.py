"""What goes to a node: yeto's code, the wheels that it lacks, and its container. Begin with `bundles.py`."""
