"""The single-vector Lanczos process."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.noise import fold, noise
from jaxdecomp._numerics.products import column_dots, column_norms, project_out
from jaxdecomp._numerics.scaling import reciprocal, rounding_floor
from jaxdecomp._operators.base import Operator


def tridiagonalize(
    operator: Operator, start: Array, steps: int, noise_level: Array, seed: Array
) -> tuple[Array, Array, Array]:
    """The diagonal and off-diagonal of Qᴴ A Q, and Q, from a unit `start` of shape (n, 1)."""

    def new_part(basis: Array, vector: Array) -> tuple[Array, Array]:
        vector = project_out(basis, project_out(basis, vector))  # unfilled columns are zero
        length = column_norms(vector)[0]
        return vector * reciprocal(length).astype(vector.dtype), length

    State = tuple[Array, Array, Array]

    def step(state: State, index: Array) -> tuple[State, tuple[Array, Array]]:
        basis, vector, norm = state
        basis = lax.dynamic_update_slice_in_dim(basis, vector, index, 1)
        image = operator.matmul(vector)
        norm = jnp.maximum(norm, column_norms(image)[0])
        following, beta = new_part(basis, image)
        broke = beta <= jnp.maximum(rounding_floor(norm), noise_level * norm)
        following = when(
            broke,
            lambda: new_part(basis, noise(fold(seed, index), (len(start), 1), start.dtype))[0],
            following,
        )
        return (basis, following, norm), (column_dots(vector, image)[0], jnp.where(broke, 0, beta))

    state = (jnp.zeros((len(start), steps), start.dtype), start, jnp.zeros_like(noise_level))
    (basis, _, _), (alpha, beta) = lax.scan(step, state, jnp.arange(steps))
    return alpha, beta[:-1], basis
