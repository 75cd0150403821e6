"""What runs where, decided without contacting a node.

Begin with `inputs.py`, which reads a job's model and rows, and then `placement.py`. `report.py` makes what `yeto rl
plan` shows.
"""
