"""Solvers. Each takes a surveyed operator and returns `Pairs`; none knows of derivatives."""
