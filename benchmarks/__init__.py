"""Perdure against its peers and against itself. Run `python -m benchmarks --help`."""
