"""Matrix products at full precision. By default GPUs use TF32 and TPUs bfloat16."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdecomp._jax.platform import has_tensor_cores, may_run_on_cpu, on_cpu

HIGHEST = lax.Precision.HIGHEST
# Sums this short are written out. In a large batch they then fuse with their neighbours, where a
# library call for each member would cost more than its arithmetic.
_WRITTEN_OUT = 4
# With fewer rows or columns than this, XLA adds a product's terms one by one. On repeated values
# the error then grows in proportion to their number, which matters from `_LONG` terms on.
_BLOCKED = 4
_LONG = 1024

# From this size on, a CPU multiplies complex matrices faster as real ones.
_SPLIT = 192

# A narrower Gram matrix takes no longer than reading its factor.
_TILE = 256


def _fold_rows(
    combine: Callable[[Array, Array], Array], reduction: Callable[..., Array], a: Array, most: int
) -> Array:
    """`reduction(a, axis=0)`, where `combine` is its binary operation."""
    if 0 < len(a) <= most:
        return functools.reduce(combine, [a[i] for i in range(len(a))])
    return reduction(a, axis=0)


def column_sums(a: Array, written_out: int = _WRITTEN_OUT) -> Array:
    return _fold_rows(jnp.add, jnp.sum, a, written_out)


def column_maxima(a: Array) -> Array:
    return _fold_rows(jnp.maximum, jnp.max, a, _WRITTEN_OUT)


def reduce_columns(sums: Sequence[Array] = (), maxima: Sequence[Array] = ()) -> tuple[Array, ...]:
    """Column sums of some small arrays, then column maxima of others, as floats.

    XLA makes one kernel of all these, and up to three of each plain reduction.
    """
    arrays = jnp.broadcast_arrays(*sums, *maxima)
    dtype, steps = jnp.result_type(*arrays), [jnp.add] * len(sums) + [jnp.maximum] * len(maxima)
    starts = [jnp.array(0 if step is jnp.add else -jnp.inf, dtype) for step in steps]

    def combine(xs: Sequence[Array], ys: Sequence[Array]) -> list[Array]:
        return [step(x, y) for step, x, y in zip(steps, xs, ys, strict=True)]

    return tuple(
        lax.reduce([x.astype(dtype) for x in arrays], starts, combine, (arrays[0].ndim - 2,))
    )


def real_diagonal(a: Array) -> Array:
    """By a masked sum, which fuses. `jnp.diagonal` gathers, and its gradient scatters."""
    return column_sums(jnp.where(jnp.eye(len(a), dtype=bool), a.real, 0))


def _widened(x: Array, axis: int, terms: int, outputs: tuple[int, int]) -> Array:
    """A factor of a product, padded along `axis` where the product is a few long sums."""
    if x.shape[axis] >= _BLOCKED or terms < max(_LONG, 8 * max(outputs)) or not may_run_on_cpu():
        return x
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, _BLOCKED - x.shape[axis])
    return jnp.pad(x, padding)


def matmul(a: Array, b: Array) -> Array:
    """a b, over any leading axes."""
    terms, (rows, columns) = a.shape[-1], (a.shape[-2], b.shape[-1])
    if (
        jnp.iscomplexobj(a)
        and jnp.iscomplexobj(b)
        and min(rows, terms, columns) >= _SPLIT
        and on_cpu()
    ):
        real_form = jnp.block([[b.real, b.imag], [-b.imag, b.real]])
        return lax.complex(*jnp.split(matmul(jnp.block([a.real, a.imag]), real_form), 2, axis=-1))
    a, b = _widened(a, -2, terms, (rows, columns)), _widened(b, -1, terms, (rows, columns))
    return jnp.matmul(a, b, precision=HIGHEST)[..., :rows, :columns]


def fused_matmul(a: Array, b: Array) -> Array:
    """`matmul`, written out for tiny factors. That is slow to transpose, so no tangent takes it."""
    if max(*a.shape, *b.shape) > _WRITTEN_OUT:
        return matmul(a, b)
    terms = [a[:, i : i + 1] * b[i : i + 1] for i in range(len(b))]
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


def adjoint(a: Array) -> Array:
    """aᴴ, over any leading axes."""
    return jnp.swapaxes(a, -1, -2).conj()


def inner(a: Array, b: Array) -> Array:
    """aᴴ b for two matrices, without a transposed copy of the wider one."""
    rows, columns = a.shape[1], b.shape[1]
    if rows == columns == 1:
        return column_sums(a.conj() * b)[None]
    if rows > columns and on_cpu():
        # XLA transposes the left factor. The barrier stops it from swapping the two back.
        return adjoint(lax.optimization_barrier(inner(b, a)))
    a, b = (_widened(x, 1, len(x), (rows, columns)) for x in (a, b))
    over_rows = (((0,), (0,)), ((), ()))
    return lax.dot_general(a.conj(), b, over_rows, precision=HIGHEST)[:rows, :columns]


def uses_tensor_cores(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """For the Gram matrix of a tall matrix of this shape."""
    return dtype == jnp.float32 and min(shape) >= _TILE and has_tensor_cores()


def tensor_gram(a: Array) -> Array:
    """aᵀ a from six bfloat16 products, which hold every bit of float32's."""
    return jnp.matmul(a.T, a, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6)


def hermitian_part(a: Array) -> Array:
    return a / 2 + adjoint(a) / 2


def skew_part(a: Array) -> Array:
    return a / 2 - adjoint(a) / 2


def project_out(basis: Array, block: Array, dual: Array | None = None) -> Array:
    """(I − Q Dᴴ) block, where Dᴴ Q = I. For orthonormal columns, D is Q."""
    return block - matmul(basis, inner(basis if dual is None else dual, block))


def squared(a: Array) -> Array:
    """|a|², entry by entry."""
    return (a.conj() * a).real


def column_dots(a: Array, b: Array) -> Array:
    """Re(aⱼᴴ bⱼ) for each column j."""
    return column_sums((a.conj() * b).real)


def column_norms(a: Array) -> Array:
    return jnp.sqrt(column_dots(a, a))


def along_rows(rows: Array, block: Array) -> Array:
    """Qᴴ block, for a basis Q that is stored as its transpose."""
    if not on_cpu():
        return matmul(rows.conj(), block)
    if block.shape[1] == 1:  # XLA's product with one column is slow, or adds term by term
        twice = lax.optimization_barrier(jnp.tile(block.T.conj(), (2, 1)))
        return lax.optimization_barrier(jnp.inner(rows, twice, precision=HIGHEST))[:, :1].conj()
    return lax.optimization_barrier(matmul(rows, lax.optimization_barrier(block.conj()))).conj()


def from_rows(rows: Array, weights: Array) -> Array:
    """Q weights. The barriers keep the product plain, the one form that a CPU is fast at."""
    if not on_cpu():
        return matmul(rows.T, weights)
    return lax.optimization_barrier(matmul(lax.optimization_barrier(weights.T), rows)).T


def outside_rows(rows: Array, block: Array) -> Array:
    """`project_out`, for a basis that is stored as its transpose."""
    return block - from_rows(rows, along_rows(rows, block))


def is_orthonormal(columns: Array, floor: float) -> Array:
    """Whether every overlap is within `floor` eps of what it should be."""
    errors = inner(columns, columns) - jnp.eye(columns.shape[1], dtype=columns.dtype)
    return jnp.max(jnp.abs(errors)) <= floor * jnp.finfo(columns.dtype).eps
