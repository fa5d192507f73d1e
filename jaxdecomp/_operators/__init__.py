"""Linear operators: each is a pytree with one block product and its adjoint."""
