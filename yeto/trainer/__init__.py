"""The trainer that torchrun starts: all of a run that needs torch and several ranks.

Begin with `loop.py`, which carries out the controller's commands. `step.py` takes one step, `backends/` holds the
model, and `publisher.py` sends its weights out.
"""
