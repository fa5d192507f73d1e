"""Numerical building blocks on plain arrays. They know nothing of operators or results."""
