"""Streams of weight releases. A release's files are cut into blocks, and each block travels whole or as a delta.

Begin with `manifest.py`. `writer.py` is the trainer's side, and `mirror.py` the sampler's.
"""
