"""Keeps a node's processes as the journal says."""
