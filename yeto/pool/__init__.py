"""Reaching nodes: SSH, the preflight, deployment and launch.

Begin with `launcher.py`. `remote.py` calls the functions of `node_calls.py` on a node.
"""
