"""The arithmetic of each algorithm: advantages, losses and rollout correction.

Begin with `objectives/`, through which the trainer uses the rest. Only `advantages.py` needs no torch.
"""
