"""Reinforcement-learning post-training on any accelerators that SSH can reach. `yeto.api` is its Python interface."""

__version__ = "0.1.0"
