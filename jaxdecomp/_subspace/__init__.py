"""The solution, a subspace with its core, and the differentiable views of it."""
