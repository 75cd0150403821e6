"""What holds and trains the model. The journal, grants and releases stay outside, so every back end shares them."""
