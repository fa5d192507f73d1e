"""The single-vector Lanczos process."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import when
from jaxdecomp._kernels.products import column_dots, column_norms, outside_rows
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import FLOOR


def tridiagonalize(problem: Problem, start: Array, steps: int) -> tuple[Array, Array, Array]:
    """The diagonal and off-diagonal of Qᴴ A Q, and Q, from a unit `start` of shape (n, 1)."""
    operator, seed = problem.operator.prepared(), problem.settings.seed(5)
    eps = problem.flat_rounding().eps

    def new_part(basis: Array, vector: Array) -> tuple[Array, Array]:
        vector = outside_rows(basis, outside_rows(basis, vector))  # unfilled rows are zero
        length = column_norms(vector)[0]
        return vector * reciprocal(length).astype(vector.dtype), length

    State = tuple[Array, Array]

    def step(state: State, index: Array) -> tuple[State, tuple[Array, Array]]:
        basis, vector = state
        basis = lax.dynamic_update_slice_in_dim(basis, vector.T, index, 0)
        image = operator.matmul(vector)
        following, beta = new_part(basis, image)
        # Only a step that cancels in full is a breakdown. One that is small beside ‖A‖ still
        # tells of the small values, which a logarithm or an inverse depends on.
        broke = beta <= FLOOR * eps * column_norms(image)[0]
        following = when(
            broke,
            lambda: new_part(basis, random_block(fold(seed, index), (len(start), 1), start.dtype))[
                0
            ],
            following,
        )
        return (basis, following), (column_dots(vector, image)[0], jnp.where(broke, 0, beta))

    state = (jnp.zeros((steps, len(start)), start.dtype), start)
    (basis, _), (alpha, beta) = lax.scan(step, state, jnp.arange(steps))
    return alpha + problem.shift, beta[:-1], basis.T
