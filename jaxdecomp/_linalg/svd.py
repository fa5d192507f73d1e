"""The library's SVD of a whole matrix that is not wide."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._backend import branch, on_host
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.full import JACOBI_COUNT, finite
from jaxdecomp._linalg.jacobi import jacobi_svd
from jaxdecomp._linalg.products import adjoint
from jaxdecomp._linalg.scaling import refuse_double_on_tpu
from jaxdecomp._linalg.stacks import in_chunks, library_call, on_whole_batch

# In a large batch, Jacobi rotations win up to this shape.
MAX_ROTATED, _MAX_ROTATED_COLUMNS = 24, 9
# On more entries at a time than this, a CPU loses more to its threads than it gains.
_JACOBI_ENTRIES = 2**14

# Above this size CUDA's own SVD loops over a batch, and can err by a thousand eps.
_MAX_BATCHED = 32

Triplets = tuple[Array, Array, Array, Array]


def suits_library(rows: int, columns: int) -> bool:
    """Otherwise the eigenpairs of Aᴴ A are the quicker start."""
    return rows <= _MAX_BATCHED or (on_cpu() and rows < 1.5 * columns)


def full_svd(matrix: Array) -> Triplets:
    """U, the descending values, V (not Vᴴ), and whether rotations kept the small ones accurate."""
    refuse_double_on_tpu(matrix)
    if not on_host():
        return _of_stack(finite(matrix))
    left, values, right_rows = np.linalg.svd(finite(matrix), full_matrices=False)
    return left, values, right_rows.T.conj(), np.False_  # type: ignore[return-value]


@on_whole_batch
def _of_stack(matrices: Array) -> Triplets:
    count, m, n = matrices.shape

    def by_library(matrices: Array) -> Triplets:
        svd = partial(lax.linalg.svd, full_matrices=False)
        left, values, right_rows = library_call(svd, matrices, 10 * m * n * n)
        return left, values, adjoint(right_rows), jnp.zeros(len(matrices), bool)

    def by_rotations(matrices: Array) -> Triplets:
        found, worked = jacobi_svd(matrices)
        rotated = *found, jnp.ones(len(matrices), bool)
        return branch(~worked, partial(by_library, matrices), lambda: rotated)

    if 1 < n <= _MAX_ROTATED_COLUMNS and m <= MAX_ROTATED and count >= JACOBI_COUNT:
        return in_chunks(by_rotations, matrices, _JACOBI_ENTRIES // (m * n) if on_cpu() else count)
    return by_library(matrices)
