"""Every causal language model of the installed transformers, as a tiny copy, through the trainer."""
