"""The first hour on a GPU, as one command: `python -m benchmarks.accelerator`."""

import os

# JAX would take most of the card at once, and leave none to CuPy and PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
