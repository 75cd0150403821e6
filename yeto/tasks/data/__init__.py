"""From data files to the rows that a run stores. Begin with `preprocess.py`."""
