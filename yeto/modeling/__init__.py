"""The torch code that the trainer, the engine and the converter's measurements share.

Begin with `structure/meta_model.py`, which builds transformers' own model with yeto's attention and experts in it.
"""
