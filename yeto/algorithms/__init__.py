"""The arithmetic of each algorithm: advantages, losses and rollout correction."""
