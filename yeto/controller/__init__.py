"""The first rank's decisions, without torch: which prompts are granted, and which groups make each step.

Begin with `coordinator.py`, which says what every rank does next. `sample_collector.py` feeds it.
"""
