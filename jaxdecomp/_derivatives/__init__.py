"""Derivative rules. They see an operator and its solved `Pairs`, and never a solver."""
