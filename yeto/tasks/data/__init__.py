"""From data files to the rows that a run stores.

Begin with `preprocess.py`. `files.py` reads records from each kind of file, and `dataset.py` turns them into rows, with
`prompt_rows.py` for the samplers' and `conversation_rows.py` for SFT's.
"""
