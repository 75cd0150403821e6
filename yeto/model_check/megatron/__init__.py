"""Compares the Megatron back end with transformers on a trainer's own cards, for `yeto nodes certify`."""
