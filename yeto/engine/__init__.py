"""The built-in engine: an inference server on transformers, with the part of vLLM's HTTP interface that yeto calls.

Begin with `server.py`, which has the routes. `batch.py` decodes many requests together.
"""
