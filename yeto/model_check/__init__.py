"""The model check: before a model trains, a tiny random copy of it is computed in each of yeto's ways.

Begin with `verdict.py`. `checks.py` compares each way with plain transformers.
"""
