"""What vLLM's workers import. This folder goes on their path, so that nothing else of ours does."""
