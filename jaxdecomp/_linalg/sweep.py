"""The inverses of many small positive definite matrices, with the batch as the last axis.

A library call for each would cost far more than its arithmetic.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.rules import Along, unchanged, with_tangent
from jaxdecomp._linalg.products import HIGHEST
from jaxdecomp._linalg.scaling import epsilon


def _tangent(along: Along, output: tuple[Array, Array], matrices: Array) -> tuple[Array, Array]:
    inverse, change = output[0], unchanged(along)
    turned = jnp.einsum("abn,bcn->acn", change, inverse, precision=HIGHEST)
    d_inverse = -jnp.einsum("abn,bcn->acn", inverse, turned, precision=HIGHEST)
    return d_inverse, jnp.sum(inverse.conj() * change, axis=(0, 1)).real


@with_tangent(_tangent)
def inverses(matrices: Array) -> tuple[Array, Array]:
    """(k, k, n) to the same, and the log-determinants, by Gauss–Jordan elimination.

    A pivot is kept above the rounding error of its diagonal entry, so a matrix that is singular to
    rounding gets the inverse of one beside it.
    """
    k, index = len(matrices), jnp.arange(len(matrices))
    least = (
        4 * k * epsilon(matrices.dtype) * matrices[index, index].real
        + jnp.finfo(matrices.dtype).tiny ** 0.5
    )
    State = tuple[Array, Array, Array]

    def sweep(j: Array, state: State) -> State:
        a, row, logs = state
        pivot, at = jnp.maximum(row[j].real, least[j]), (index == j)[:, None]
        scaled = jnp.where(at, -1, row) / pivot
        a = jnp.where(at[:, None] | at, 0, a) - jnp.where(at, -1, row.conj())[:, None] * scaled
        return a, a[jnp.minimum(j + 1, k - 1)], logs + jnp.log(pivot)

    logs = jnp.zeros(matrices.shape[-1], least.dtype)
    if not k:
        return matrices, logs
    swept, _, logs = lax.fori_loop(0, k, sweep, (matrices, matrices[0], logs))
    return -swept, logs
