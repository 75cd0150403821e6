"""What each node is told, and what it says of itself. Begin with `assignment.py`."""
