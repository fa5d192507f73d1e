"""Full decompositions of matrices that are small enough for them."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.products import adjoint

# Above these sizes OpenBLAS wakes its threads, which then spin against XLA's for about 0.1 s.
# For the SVD the size holds with QR iteration; with divide and conquer it is 40.
QUIET_EIGH = 63
QUIET_SVD = 88


def _finite(matrix: Array) -> Array:
    # LAPACK can loop forever on Inf. Callers find bad input by its residuals or its survey.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


def full_eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors, for the Hermitian part of `matrix`."""
    values, vectors = jnp.linalg.eigh(_finite(matrix))
    return values, vectors


def full_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the descending singular values, and V (not Vᴴ), in the thin form."""
    by_qr = partial(lax.linalg.svd, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)
    by_default = partial(lax.linalg.svd, full_matrices=False)
    if 40 < min(matrix.shape) <= max(matrix.shape) <= QUIET_SVD:
        left, values, right_rows = lax.platform_dependent(
            _finite(matrix), cpu=by_qr, default=by_default
        )
    else:
        left, values, right_rows = by_default(_finite(matrix))
    return left, values, adjoint(right_rows)
