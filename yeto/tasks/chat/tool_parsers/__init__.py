"""A model's tool calls, in whatever form its own chat template writes them. Begin with `form_finder.py`."""
