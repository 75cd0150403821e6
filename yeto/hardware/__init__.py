"""Cards: the catalog, the vendors' tools, and an island's environment. Begin with `catalog.py`."""
