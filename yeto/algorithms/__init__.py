"""The arithmetic of each algorithm: advantages, losses and rollout correction.

Begin with `objectives/`, through which the trainer uses the rest. `advantages.py`, `gae.py` and `critic_job.py`
need no torch.
"""
