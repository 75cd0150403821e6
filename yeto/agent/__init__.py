"""The node agent: the daemon that keeps a node's processes as the journal says.

Begin with `loop.py`. Its decisions are the pure functions of `restart_policy.py`.
"""
