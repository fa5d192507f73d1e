"""Determinants of whole matrices."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.rules import of_inverse, unchanged, with_tangent
from jaxdecomp._kernels.full import cholesky, triangular_inverse
from jaxdecomp._kernels.products import hermitian_part, inner
from jaxdecomp._kernels.scaling import epsilon
from jaxdecomp._kernels.stacks import library_call, on_whole_batch


@with_tangent(of_inverse)
def _inverse(matrix: Array, factor: Array) -> Array:
    root = triangular_inverse(factor)
    return inner(root, root)


@with_tangent(lambda along, _, *x: jnp.sum((_inverse(*x).conj() * unchanged(along)).real))
def _from_factor(matrix: Array, factor: Array) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(factor).real))


def log_determinant(matrix: Array) -> tuple[Array, Array]:
    """Of the Hermitian part, with its rounding error. It is NaN unless that is definite."""
    fixed = hermitian_part(lax.stop_gradient(matrix))
    factor, eps = cholesky(fixed), epsilon(matrix.dtype)
    pivots = jnp.diagonal(factor).real
    # Each squared pivot is what remains of a diagonal entry, and has that entry's rounding error.
    # On a kernel those errors share their sign.
    cancelled = eps * (jnp.sqrt(jnp.diagonal(fixed).real) / pivots) ** 2
    error = jnp.sum(cancelled) + 2 * eps * jnp.sum(jnp.abs(jnp.log(pivots)))
    return _from_factor(hermitian_part(matrix), factor) * jnp.where(
        jnp.max(cancelled) < 0.5, 1, jnp.nan
    ).astype(pivots.dtype), error


def orientation(square: Array) -> Array:
    """The sign of the determinant of a real, orthogonal matrix."""
    if len(square) <= 3:  # JAX has closed forms for these
        return jnp.sign(square[0, 0] if len(square) == 1 else jnp.linalg.det(square))
    cost = len(square) ** 3
    return on_whole_batch(lambda stack: library_call(jnp.linalg.slogdet, stack, cost)[0])(square)
