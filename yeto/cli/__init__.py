"""The command line: a thin layer over `yeto.api` that reads flags and prints results."""
