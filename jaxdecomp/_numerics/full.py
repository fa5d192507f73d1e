"""Full decompositions of matrices that are small enough for them."""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.products import adjoint


def _finite(matrix: Array) -> Array:
    # LAPACK can loop forever on Inf. Callers find bad input by its residuals or its survey.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


def full_eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors, for the Hermitian part of `matrix`."""
    values, vectors = jnp.linalg.eigh(_finite(matrix))
    return values, vectors


def full_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the descending singular values, and V (not Vᴴ), in the thin form."""
    left, values, right_rows = jnp.linalg.svd(_finite(matrix), full_matrices=False)
    return left, values, adjoint(right_rows)
