"""A job from a launch script of verl's or siiRL's. The script is read, and never run."""
