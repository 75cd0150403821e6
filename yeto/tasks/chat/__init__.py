"""Messages, and how a model's own template writes them. Begin with `messages.py`, and then `chat_form.py`."""
