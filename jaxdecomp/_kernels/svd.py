"""The SVD of a whole matrix that is not wide."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.full import JACOBI_COUNT, finite, full_eigh, refuse_double_on_tpu
from jaxdecomp._kernels.jacobi import jacobi_svd
from jaxdecomp._kernels.orthonormal import orthonormalize
from jaxdecomp._kernels.products import adjoint, inner, matmul
from jaxdecomp._kernels.stacks import in_chunks, library_call, on_whole_batch

# In a large batch, Jacobi rotations win up to this shape.
JACOBI_SVD = (24, 9)
# On more entries at a time than this, a CPU loses more to its threads than it gains.
_JACOBI_ENTRIES = 2**14

# Above this size CUDA's own SVD loops over a batch, and can err by a thousand eps.
_MAX_BATCHED = 32


def full_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the descending singular values, and V (not Vᴴ), in the thin form."""
    refuse_double_on_tpu(matrix)
    (m, n), matrix = matrix.shape, finite(matrix)
    if on_cpu() or m <= _MAX_BATCHED:
        return _of_stack(matrix)
    if m == n:
        return _by_eigh(matrix)
    basis = orthonormalize(matrix, jnp.uint32(0))
    left, values, right = full_svd(inner(basis, matrix))
    return matmul(basis, left), values, right


def _by_eigh(square: Array) -> tuple[Array, Array, Array]:
    """From the eigenpairs ±σ, (u, ±v) of [[0, A], [Aᴴ, 0]], which square nothing.

    Its rows are interleaved, so that diagonal blocks of A stay blocks. Where σ is rounding error
    the two signs mix, and any orthonormal u and v will do.
    """
    n = len(square)
    upper = jnp.kron(square, jnp.eye(2, k=1, dtype=square.dtype))
    values, vectors = full_eigh(upper + adjoint(upper))
    left, right = (orthonormalize(vectors[side::2, :n], jnp.uint32(side)) for side in (0, 1))
    return left, jnp.maximum(values[:n], 0), right


@on_whole_batch
def _of_stack(matrices: Array) -> tuple[Array, Array, Array]:
    count, m, n = matrices.shape

    def by_library(matrices: Array) -> tuple[Array, Array, Array]:
        svd = partial(lax.linalg.svd, full_matrices=False)
        left, values, right_rows = library_call(svd, matrices, 10 * m * n * n)
        return left, values, adjoint(right_rows)

    def by_rotations(matrices: Array) -> tuple[Array, Array, Array]:
        found, worked = jacobi_svd(matrices)
        return lax.cond(batch_max(~worked), partial(by_library, matrices), lambda: found)

    if 1 < n <= JACOBI_SVD[1] and m <= JACOBI_SVD[0] and count >= JACOBI_COUNT:
        return in_chunks(by_rotations, matrices, _JACOBI_ENTRIES // (m * n) if on_cpu() else count)
    return by_library(matrices)
