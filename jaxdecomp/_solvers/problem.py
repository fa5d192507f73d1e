"""What a solver is asked to do."""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.pairs import Which
from jaxdecomp._numerics.pytree import pytree, static
from jaxdecomp._numerics.scaling import epsilon
from jaxdecomp._operators.base import Scaled

# Solvers aim at a rounding floor of this many eps·‖A‖.
FLOOR = 4.0


@pytree
class Problem:
    operator: Scaled  # tall or square
    tol: Array
    max_iter: Array
    seed: Array
    noise: Array
    usable: Array  # False for refused input, on which no work should be spent
    start: Array | None  # guesses at the right vectors; zero columns are ignored
    k: int = static()
    which: Which = static()
    hermitian: bool = static()  # eigenpairs if true, singular triplets if not
    first_floor: float = static(default=FLOOR)

    def allowance(self, values: Array, norm: Array, floor: Array | float = FLOOR) -> Array:
        """The largest residual at which each pair counts as converged."""
        relative_floor = jnp.maximum(
            floor * epsilon(norm.dtype), self.noise * (floor / FLOOR) ** 0.5
        )
        return self.tol * jnp.abs(values) + relative_floor * norm
