"""Full decompositions of matrices that are small enough for them."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._kernels.jacobi import jacobi_eigh, jacobi_svd
from jaxdecomp._kernels.products import adjoint, hermitian_part
from jaxdecomp._kernels.stacks import library_call, on_whole_batch

# Jacobi rotations win up to these sizes, and repay their compile time from this count.
_JACOBI_EIGH = 6
JACOBI_SVD = (24, 9)
_JACOBI_COUNT = 256


def _finite(matrix: Array) -> Array:
    # LAPACK can loop forever on Inf. Callers find bad input by its residuals or its survey.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


@on_whole_batch
def full_eigh(matrices: Array) -> tuple[Array, Array]:
    """Descending eigenvalues and their vectors, for the Hermitian part."""
    (count, n, _), matrices = matrices.shape, hermitian_part(_finite(matrices))
    if 1 < n <= _JACOBI_EIGH and count >= _JACOBI_COUNT:
        return jacobi_eigh(matrices)
    eigh = partial(lax.linalg.eigh, symmetrize_input=False)
    vectors, values = library_call(eigh, -matrices, 5 * n**3)
    return -values, vectors


@on_whole_batch
def full_svd(matrices: Array) -> tuple[Array, Array, Array]:
    """U, the descending singular values, and V (not Vᴴ), in the thin form."""
    (count, m, n), matrices = matrices.shape, _finite(matrices)

    def by_library(stack: Array) -> tuple[Array, Array, Array]:
        svd = partial(lax.linalg.svd, full_matrices=False)
        left, values, right_rows = library_call(svd, stack, 10 * m * n * min(m, n))
        return left, values, adjoint(right_rows)

    def by_rotations(stack: Array) -> tuple[Array, Array, Array]:
        found, worked = jacobi_svd(stack)
        return lax.cond(batch_max(~worked), lambda: by_library(stack), lambda: found)

    if 1 < n <= min(m, JACOBI_SVD[1]) and m <= JACOBI_SVD[0] and count >= _JACOBI_COUNT:
        return by_rotations(matrices)
    return by_library(matrices)


@on_whole_batch
def cholesky(matrices: Array) -> Array:
    """The lower factor, from the lower triangle."""
    factor = partial(lax.linalg.cholesky, symmetrize_input=False)
    return library_call(factor, matrices, matrices.shape[-1] ** 3 // 3)
