"""`make card-report`: all that one card can show, as one JSON file. Begin with `__main__.py`, which lists the parts."""
