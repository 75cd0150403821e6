"""Groups that the trainer makes itself, for a method without samplers. Begin with `factory.py`."""
