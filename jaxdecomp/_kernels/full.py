"""The eigenpairs and the Cholesky factor of a whole Hermitian matrix."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.platform import platform
from jaxdecomp._kernels.jacobi import jacobi_eigh
from jaxdecomp._kernels.products import adjoint, hermitian_part
from jaxdecomp._kernels.stacks import library_call, on_whole_batch

# Jacobi rotations win up to this size, and repay their compile time from this count.
_JACOBI_EIGH = 6
JACOBI_COUNT = 256


def refuse_double_on_tpu(matrix: Array) -> None:
    if platform() == "tpu" and jnp.finfo(matrix.dtype).bits > 32:
        raise ValueError(
            f"a TPU cannot decompose {matrix.dtype}: it only emulates double precision, and its "
            "eigensolver stops at single. Cast the input to 32 bits, or put it on a CPU"
        )


def finite(matrix: Array) -> Array:
    # LAPACK can loop forever on Inf. Callers find bad input by its residuals or its survey.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


@on_whole_batch
def full_eigh(matrices: Array) -> tuple[Array, Array]:
    """Descending eigenvalues and their vectors, for the Hermitian part."""
    refuse_double_on_tpu(matrices)
    (count, n, _), matrices = matrices.shape, hermitian_part(finite(matrices))
    if 1 < n <= _JACOBI_EIGH and count >= JACOBI_COUNT:
        return jacobi_eigh(matrices)
    eigh = partial(lax.linalg.eigh, symmetrize_input=False)
    vectors, values = library_call(eigh, -matrices, 5 * n**3)
    return -values, vectors


@on_whole_batch
def cholesky(matrices: Array) -> Array:
    """The lower factor, from the lower triangle."""
    factor = partial(lax.linalg.cholesky, symmetrize_input=False)
    return library_call(factor, matrices, matrices.shape[-1] ** 3 // 3)


@on_whole_batch
def triangular_inverse(factors: Array) -> Array:
    """L⁻¹ for a lower triangle L."""

    def inverse(stack: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(stack.shape[-1], dtype=stack.dtype), stack.shape)
        return lax.linalg.triangular_solve(stack, identity, left_side=True, lower=True)

    return library_call(inverse, factors, factors.shape[-1] ** 3)


def inverse_cholesky(matrix: Array) -> Array:
    """L⁻ᴴ for the lower factor L. It is NaN unless the matrix is positive definite."""
    return adjoint(triangular_inverse(cholesky(matrix)))
