"""Reinforcement-learning post-training on any accelerators that SSH can reach."""

__version__ = "0.1.0"
