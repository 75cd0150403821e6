"""A transformers model's parts, and the tensors that fill them. Begin with `meta_model.py`."""
