"""Reinforcement-learning post-training on any accelerators that SSH can reach. `yeto.api` is its Python interface."""

from yeto import aliases

__version__ = "0.1.0"

aliases.install()
