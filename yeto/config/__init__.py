"""The inventory and the job file, read and checked.

Begin with `job.py` and `inventory_file.py`, whose docstrings are the keys' reference. `nodes.py` has the inventory as
the rest of yeto sees it, and `methods.py` what each kind of training needs.
"""
