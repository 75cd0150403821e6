"""Bytes under keys, on a file system, S3 or OSS.

Begin with `base.py`, the interface. `file.py` and `bucket.py` implement it, and `factory.py` chooses.
"""
