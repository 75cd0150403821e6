"""The back end on transformers' own models, sharded by FSDP2. Begin with `policy.py`."""
