"""Reading YAML files as people save them, and wording their faults. Begin with `schema.py`."""
