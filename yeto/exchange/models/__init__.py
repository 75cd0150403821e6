"""What a process with torch found out about a model, for those without. Begin with `model_checks.py`."""
