"""The library's eigenpairs and Cholesky factor of a whole Hermitian matrix."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._backend import on_host, xp
from jaxdecomp._linalg.jacobi import jacobi_eigh
from jaxdecomp._linalg.masks import identity
from jaxdecomp._linalg.products import adjoint, hermitian_part, largest, reduce_columns
from jaxdecomp._linalg.scaling import refuse_double_on_tpu
from jaxdecomp._linalg.stacks import library_call, on_whole_batch

# Jacobi rotations win up to this size, and repay their compile time from this count.
_JACOBI_EIGH = 6
JACOBI_COUNT = 256


def finite(matrix: Array) -> Array:
    # LAPACK can loop forever on Inf. Callers find bad input by its residuals or its validation.
    return xp.where(xp.isfinite(matrix), matrix, 0)


def _takes_rotations(stack: Array) -> bool:
    return 1 < stack.shape[-1] <= _JACOBI_EIGH and len(stack) >= JACOBI_COUNT


def is_rotated(matrix: Array) -> Any:
    """Whether `full_eigh` takes Jacobi rotations, which keep small values accurate."""
    if on_host() or len(matrix) > _JACOBI_EIGH:
        return np.False_
    return on_whole_batch(lambda stack: jnp.bool_(_takes_rotations(stack)))(matrix)


@on_whole_batch
def _eigh_of_stack(matrices: Array) -> tuple[Array, Array]:
    refuse_double_on_tpu(matrices)
    if _takes_rotations(matrices):
        return jacobi_eigh(matrices)
    eigh = partial(lax.linalg.eigh, symmetrize_input=False, sort_eigenvalues=True)
    vectors, values = library_call(eigh, -matrices, 5 * matrices.shape[-1] ** 3)
    return -values, vectors


def full_eigh(matrix: Array) -> tuple[Array, Array]:
    """Descending eigenvalues and their vectors, for the Hermitian part."""
    matrix = finite(hermitian_part(matrix))
    if not on_host():
        return _eigh_of_stack(matrix)
    values, vectors = np.linalg.eigh(-matrix)
    return -values, vectors  # type: ignore[return-value]


def partial_eigh(matrix: Array, active: Array) -> tuple[Array, Array]:
    """The pairs of the `active` rows and columns, descending. Vectors of the others follow."""
    n = len(matrix)
    if on_host():
        count = int(active.sum())
        values, vectors = np.zeros(n, matrix.real.dtype), np.zeros_like(matrix)
        values[:count], vectors[active, :count] = full_eigh(matrix[np.ix_(active, active)])
        return values, vectors  # type: ignore[return-value]
    block = jnp.where(active & active[:, None], matrix, 0)
    # The other rows get a value below all of the block's, which Gershgorin's discs bound.
    bound = largest(reduce_columns([jnp.abs(block)])[0])
    parked = jnp.where(bound > 0, -1.5 * bound, -1)
    return full_eigh(jnp.where(identity(n) & ~active, parked, block))


@on_whole_batch
def _cholesky_of_stack(matrices: Array) -> Array:
    factor = partial(lax.linalg.cholesky, symmetrize_input=False)
    return library_call(factor, matrices, matrices.shape[-1] ** 3 // 3)


def cholesky(matrix: Array) -> Array:
    """The lower factor, from the lower triangle. It is NaN unless the matrix is definite."""
    if not on_host():
        return _cholesky_of_stack(matrix)
    try:
        return np.linalg.cholesky(matrix)  # type: ignore[return-value]
    except np.linalg.LinAlgError:
        return xp.full_like(matrix, np.nan)


@on_whole_batch
def _inverse_of_stack(factors: Array) -> Array:
    def inverse(stack: Array) -> Array:
        eye = jnp.broadcast_to(identity(stack.shape[-1], stack.dtype), stack.shape)
        return lax.linalg.triangular_solve(stack, eye, left_side=True, lower=True)

    return library_call(inverse, factors, factors.shape[-1] ** 3)


def triangular_inverse(factor: Array) -> Array:
    """L⁻¹ for a lower triangle L."""
    if not on_host():
        return _inverse_of_stack(factor)
    # NumPy has no triangular solve. Its general one exchanges no rows of an upper triangle.
    if (half := len(factor) // 2) < 32:
        return xp.linalg.inv(factor.T).T if xp.isfinite(factor).all() else factor
    first, last = triangular_inverse(factor[:half, :half]), triangular_inverse(factor[half:, half:])
    corner = -last @ (factor[half:, :half] @ first)
    return xp.block([[first, xp.zeros_like(corner.T)], [corner, last]])


def inverse_cholesky(matrix: Array) -> Array:
    """L⁻ᴴ for the lower factor L. It is NaN unless the matrix is positive definite."""
    return adjoint(triangular_inverse(cholesky(matrix)))
