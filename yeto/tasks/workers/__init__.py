"""Users' functions in processes of their own. Begin with `pool.py`. `blame.py` says whose fault a failure is."""
