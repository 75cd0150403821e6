"""The torch code that the trainer, the engine and the converter's measurements share."""
