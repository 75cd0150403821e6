"""Running engines, for any role: starting them, calling them, and changing their weights.

Begin with `replica_pool.py`, which holds a node's replicas. `client.py` speaks to one, and `engines/` has the kinds.
"""
