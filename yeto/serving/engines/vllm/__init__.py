"""vLLM and vLLM-Ascend. Begin with `engine.py`, which joins their `features`, replicas' `shapes` and `command`."""
