"""What the store says of a run."""
