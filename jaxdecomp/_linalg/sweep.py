"""The inverses of many small positive definite matrices, with the batch as the last axis.

A library call for each would cost far more than its arithmetic.
"""

from jax import Array

from jaxdecomp._backend import loop, set_rows, xp
from jaxdecomp._jax.rules import Along, unchanged, with_tangent
from jaxdecomp._linalg.products import HIGHEST
from jaxdecomp._linalg.scaling import epsilon


def _tangent(along: Along, output: tuple[Array, Array], matrices: Array) -> tuple[Array, Array]:
    inverse, change = output[0], unchanged(along)
    turned = xp.einsum("abn,bcn->acn", change, inverse, precision=HIGHEST)
    d_inverse = -xp.einsum("abn,bcn->acn", inverse, turned, precision=HIGHEST)
    return d_inverse, xp.sum(inverse.conj() * change, axis=(0, 1)).real


@with_tangent(_tangent)
def inverses(matrices: Array) -> tuple[Array, Array]:
    """(k, k, n) to the same, and the log-determinants, by Gauss–Jordan elimination.

    A pivot is kept above the rounding error of its diagonal entry, so a matrix that is singular to
    rounding gets the inverse of one beside it.
    """
    k, index = len(matrices), xp.arange(len(matrices))
    least = (
        4 * k * epsilon(matrices.dtype) * matrices[index, index].real
        + xp.finfo(matrices.dtype).tiny ** 0.5
    )
    State = tuple[Array, Array, Array]

    def sweep(j: Array, state: State) -> State:
        a, row, logs = state
        pivot, at = xp.maximum(row[j].real, least[j]), (index == j)[:, None]
        row, cleared = xp.where(at, -1, row), xp.zeros_like(row)
        a = set_rows(set_rows(a, j, cleared[None]), j, cleared[:, None], 1)
        a -= row.conj()[:, None] * (row / pivot)  # in place, on the host
        return a, a[xp.minimum(j + 1, k - 1)], logs + xp.log(pivot)

    logs = xp.zeros(matrices.shape[-1], least.dtype)
    if not k:
        return matrices, logs
    swept, _, logs = loop(k, sweep, (matrices.copy(), matrices[0], logs))
    return -swept, logs
