"""Full decompositions of matrices that are small enough for them."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdecomp._kernels.jacobi import jacobi_eigh
from jaxdecomp._kernels.products import adjoint, hermitian_part

# Above these sizes OpenBLAS wakes its threads, which then spin against XLA's for about 0.1 s.
# For the SVD the size holds with QR iteration; with divide and conquer it is 40.
QUIET_EIGH = 63
QUIET_SVD = 88
# Jacobi rotations across a stack win up to this size, and repay their compile time from this count.
_JACOBI_SIZE = 6
_JACOBI_COUNT = 256


def _finite(matrix: Array) -> Array:
    # LAPACK can loop forever on Inf. Callers find bad input by its residuals or its survey.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


def full_eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors, for the Hermitian part of `matrix`."""
    values, vectors = _eigh_of_stack(hermitian_part(_finite(matrix))[None])
    return values[0], vectors[0]


@custom_vmap
def _eigh_of_stack(matrices: Array) -> tuple[Array, Array]:
    """It gathers every enclosing `vmap` into one stack, whose size chooses the method."""
    count, n, _ = matrices.shape
    if 1 < n <= _JACOBI_SIZE and count >= _JACOBI_COUNT:
        return jacobi_eigh(matrices)
    vectors, values = lax.linalg.eigh(matrices, symmetrize_input=False)
    return values, vectors


@_eigh_of_stack.def_vmap
def _grow_stack(size: int, batched: list[bool], stacks: Array) -> tuple[Any, tuple[bool, bool]]:
    found = _eigh_of_stack(lax.collapse(stacks, 0, 2))
    return tuple(x.reshape(*stacks.shape[:2], *x.shape[1:]) for x in found), (True, True)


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
