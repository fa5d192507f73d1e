"""The public solver calls: their checks, defaults and docstrings."""
