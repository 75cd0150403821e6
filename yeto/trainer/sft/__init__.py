"""Supervised fine-tuning. The trainer makes groups of the rows itself, and trains on them as on a sampler's."""
