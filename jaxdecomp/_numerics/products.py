"""Matrix products at full precision. By default GPUs use TF32 and TPUs bfloat16."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

HIGHEST = lax.Precision.HIGHEST
# Sums this short are written out. In a large batch they then fuse with their neighbours, where a
# library call for each member would cost more than its arithmetic.
_WRITTEN_OUT = 4


def _fold_rows(
    combine: Callable[[Array, Array], Array], reduction: Callable[..., Array], a: Array
) -> Array:
    """`reduction(a, axis=0)`, where `combine` is its binary operation."""
    if 0 < len(a) <= _WRITTEN_OUT:
        return functools.reduce(combine, [a[i] for i in range(len(a))])
    return reduction(a, axis=0)


def column_sums(a: Array) -> Array:
    return _fold_rows(jnp.add, jnp.sum, a)


def column_maxima(a: Array) -> Array:
    return _fold_rows(jnp.maximum, jnp.max, a)


def matmul(a: Array, b: Array) -> Array:
    """a b, over any leading axes."""
    return jnp.matmul(a, b, precision=HIGHEST)


def adjoint(a: Array) -> Array:
    """aᴴ, over any leading axes."""
    return jnp.swapaxes(a, -1, -2).conj()


def inner(a: Array, b: Array) -> Array:
    """aᴴ b for two matrices, without a transposed copy of the wider one."""
    over_rows = (((0,), (0,)), ((), ()))
    if a.shape[1] <= b.shape[1]:
        return lax.dot_general(a.conj(), b, over_rows, precision=HIGHEST)
    # XLA transposes the left factor. The barrier stops it from swapping the two back.
    swapped = lax.dot_general(b.conj(), a, over_rows, precision=HIGHEST)
    return adjoint(lax.optimization_barrier(swapped))


def hermitian_part(a: Array) -> Array:
    return a / 2 + adjoint(a) / 2


def project_out(basis: Array, block: Array) -> Array:
    """(I − Q Qᴴ) block, for Q with orthonormal columns."""
    return block - matmul(basis, inner(basis, block))


def column_dots(a: Array, b: Array) -> Array:
    """Re(aⱼᴴ bⱼ) for each column j."""
    return column_sums((a.conj() * b).real)


def column_norms(a: Array) -> Array:
    return jnp.sqrt(column_dots(a, a))
