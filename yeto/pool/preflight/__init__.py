"""All that is checked before a card is used. Begin with `stages.py`."""
