"""Reaching nodes: SSH, the preflight, deployment and launch."""
