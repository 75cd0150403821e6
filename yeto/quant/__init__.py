"""The integer grid, and the conversion of checkpoints to it. The public functions are in `yeto.quant.api`.

Begin with `convert.py`: `source.py` reads a checkpoint, `layout.py` plans the files, and `writer.py` writes them.
"""
