"""Streams of weight releases. A release's files are cut into blocks, and each block travels whole or as a delta."""
