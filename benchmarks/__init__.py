"""Time to equal accuracy against other libraries. Run `python -m benchmarks --help`."""
