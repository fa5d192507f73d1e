"""Matrix products at full precision. By default GPUs use TF32 and TPUs bfloat16."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._backend import barrier, on_host, xp
from jaxdecomp._jax.platform import may_run_on_cpu, on_cpu
from jaxdecomp._linalg.masks import identity, lower

HIGHEST = lax.Precision.HIGHEST
# Sums this short are written out. In a large batch they then fuse with their neighbours, where a
# library call for each member would cost more than its arithmetic.
_WRITTEN_OUT = 4
# With fewer rows or columns than this, XLA adds a product's terms one by one. On repeated values
# the error then grows in proportion to their number, which matters from `_LONG` terms on.
_BLOCKED = 4
_LONG = 1024
# NumPy adds up columns term by term too, and slowly if they are few. So it takes runs of this many.
_RUN = 64
# Up to this many entries for each array, a reduction is compiled for few kernels and not for speed.
_JOINT = 2**15
# XLA splits a reduction over more entries than this into several kernels.
_UNSPLIT = 32
# Up to this many entries, the host multiplies by a narrow block one column at a time.
_CACHED = 2**22
# OpenBLAS does not repack the factors of a product with up to this many terms in all.
_UNPACKED = 10**6

# From this size on, a CPU multiplies complex matrices faster as real ones.
_SPLIT = 192


def as_double(terms: Any) -> Any:
    """A NumPy array or SciPy matrix, in double precision for a long sum."""
    return terms.astype(np.promote_types(terms.dtype, float), copy=False)


def _fold_rows(combine: Any, reduction: Callable[..., Array], a: Any, most: int) -> Array:
    """`reduction(a, axis=0)`, where `combine` is its ufunc."""
    if not on_host():
        is_short = 0 < len(a) <= most
        return (
            functools.reduce(combine, [a[i] for i in range(len(a))])
            if is_short
            else reduction(a, axis=0)
        )
    while a.ndim == 2 and len(a) > 4 * _RUN and not a.flags.f_contiguous and a.flags.c_contiguous:
        whole = len(a) // _RUN * _RUN
        runs = combine.reduce(a[:whole].reshape(_RUN, -1)).reshape(-1, a.shape[1])
        a = np.concatenate([runs, a[whole:]])
    return combine.reduce(a)


def column_sums(a: Array, written_out: int = _WRITTEN_OUT) -> Array:
    return _fold_rows(xp.add, xp.sum, a, written_out)


def column_maxima(a: Array) -> Array:
    return _fold_rows(xp.maximum, xp.max, a, _WRITTEN_OUT)


def reduce_columns(
    sums: Sequence[Any] = (), maxima: Sequence[Any] = (), joint: bool = False
) -> tuple[Array, ...]:
    """Column sums of some arrays, then column maxima of others, as floats.

    XLA makes one kernel of a joint reduction, with all that feeds it, and up to 4 of a plain one.
    But it runs a plain one several times as fast, so large arrays take that, unless `joint` is
    set for code that takes little of the run time.
    """
    arrays: Any = (*sums, *maxima)
    if on_host() and len(arrays) == 1 and arrays[0].ndim == 2 and arrays[0].dtype.kind == "f":
        return ((column_sums if sums else column_maxima)(arrays[0]),)
    arrays, steps = xp.broadcast_arrays(*arrays), [xp.add] * len(sums) + [xp.maximum] * len(maxima)
    dtype, shape = next((x.dtype for x in arrays if x.dtype.kind == "f"), float), arrays[0].shape
    arrays = [x.astype(dtype, copy=False) for x in arrays]
    is_large = arrays[0].size > _JOINT * len(arrays) and not joint
    is_short = shape[0] <= (_UNSPLIT if len(arrays) == 1 and shape[1] <= _UNSPLIT else _WRITTEN_OUT)
    if len(shape) == 2 and (on_host() or is_large or is_short):
        plain = [column_sums] * len(sums) + [column_maxima] * len(maxima)
        return tuple(reduction(x) for reduction, x in zip(plain, arrays, strict=True))
    if len(arrays) == 1:  # XLA would take a lone array's for a plain one
        found, none = reduce_columns(
            [*sums, *[0.0] * len(sums)], [*maxima, *[-xp.inf] * len(maxima)], joint
        )
        return (steps[0](found, none),)
    starts = [xp.array(0 if step is xp.add else -xp.inf, dtype) for step in steps]

    def combine(xs: Sequence[Array], ys: Sequence[Array]) -> list[Array]:
        return [step(x, y) for step, x, y in zip(steps, xs, ys, strict=True)]

    return tuple(lax.reduce(arrays, starts, combine, (len(shape) - 2,)))


def diagonal(a: Array) -> Array:
    """By a slice, which fuses. `jnp.diagonal` gathers, and its gradient scatters."""
    return a.diagonal() if on_host() else a.reshape(-1)[:: len(a) + 1]


def real_diagonal(a: Array) -> Array:
    return diagonal(a).real


def _widened(x: Array, axis: int, terms: int, outputs: tuple[int, int]) -> Array:
    """A factor of a product, padded along `axis` where the product is a few long sums."""
    if x.shape[axis] >= _BLOCKED or terms < max(_LONG, 8 * max(outputs)) or not may_run_on_cpu():
        return x
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, _BLOCKED - x.shape[axis])
    return xp.pad(x, padding)


def matmul(a: Array, b: Array) -> Array:
    """a b, over any leading axes."""
    terms, (rows, columns) = a.shape[-1], (a.shape[-2], b.shape[-1])
    if on_host() and max(rows, columns) < _BLOCKED and terms >= _LONG:  # BLAS adds term by term
        return (a @ as_double(b)).astype(np.result_type(a, b))
    if on_host():  # BLAS repacks a large factor for each product, but not for a single vector
        is_narrow = b.ndim == a.ndim == 2 and 1 < b.shape[1] <= 4 and _JOINT <= a.size <= _CACHED
        return (a @ np.ascontiguousarray(b.T)[..., None])[..., 0].T if is_narrow else a @ b
    if (
        xp.iscomplexobj(a)
        and xp.iscomplexobj(b)
        and min(rows, terms, columns) >= _SPLIT
        and on_cpu()
    ):
        real_form = xp.block([[b.real, b.imag], [-b.imag, b.real]])
        return lax.complex(*xp.split(matmul(xp.block([a.real, a.imag]), real_form), 2, axis=-1))
    a, b = _widened(a, -2, terms, (rows, columns)), _widened(b, -1, terms, (rows, columns))
    return xp.matmul(a, b, precision=HIGHEST)[..., :rows, :columns]


def fused_matmul(a: Array, b: Array) -> Array:
    """`matmul`, written out for tiny factors. That is slow to transpose, so no tangent takes it."""
    if on_host() or max(*a.shape, *b.shape) > _WRITTEN_OUT:
        return matmul(a, b)
    terms = [a[:, i : i + 1] * b[i : i + 1] for i in range(len(b))]
    return barrier(functools.reduce(xp.add, terms))


def adjoint(a: Array) -> Array:
    """aᴴ, over any leading axes."""
    return a.mT.conj()


def inner(a: Array, b: Array) -> Array:
    """aᴴ b for two matrices, without a transposed copy of the wider one."""
    rows, columns = a.shape[1], b.shape[1]
    if on_host():
        return matmul(a.T, b.conj()).conj()
    if rows == columns == 1:
        return column_sums(a.conj() * b)[None]
    if rows > columns and on_cpu():
        # XLA transposes the left factor. The barrier stops it from swapping the two back.
        return adjoint(barrier(inner(b, a)))
    a, b = (_widened(x, 1, len(x), (rows, columns)) for x in (a, b))
    over_rows = (((0,), (0,)), ((), ()))
    return lax.dot_general(a.conj(), b, over_rows, precision=HIGHEST)[:rows, :columns]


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
    """Re(aⱼᴴ bⱼ) for each column j. The host sums runs of products without storing them."""
    if not on_host() or a.size < _JOINT or a.ndim != 2 or a.shape != b.shape:
        return column_sums((a.conj() * b).real)
    whole = len(a) // _RUN * _RUN
    runs = (x[:whole].reshape(_RUN, -1, x.shape[1]) for x in (a.conj(), b))
    rest = a[whole:].conj() * b[whole:]
    return column_sums(xp.vstack([xp.einsum("ijk,ijk->jk", *runs), rest]).real)


def column_squares(a: Array, joint: bool = False) -> Array:
    """‖aⱼ‖² for each column j, by one kernel."""
    return column_dots(a, a) if on_host() else reduce_columns([squared(a)], joint=joint)[0]


def column_norms(a: Array) -> Array:
    return xp.sqrt(column_dots(a, a))


def column_lengths(a: Array, joint: bool = False) -> Array:
    """`column_norms`, by one kernel, which reverse mode cannot go through."""
    return xp.sqrt(column_squares(a, joint))


def _panels(rows: Array, width: int) -> list[slice]:
    """On the host, cuts through a long basis, for its product with a narrow block."""
    if not (on_host() and 1 < width <= 4 and rows.size * width > _UNPACKED and len(rows) < 256):
        return []
    length = _UNPACKED // (len(rows) * width)
    return [np.s_[first : first + length] for first in range(0, rows.shape[1], length)]


def along_rows(rows: Array, block: Array) -> Array:
    """Qᴴ block, for a basis Q that is stored as its transpose."""
    if panels := _panels(rows, block.shape[1]):
        return sum(rows[:, panel] @ block[panel].conj() for panel in panels).conj()  # type: ignore[union-attr]
    if on_host():
        return matmul(rows, block.conj()).conj()
    if not on_cpu():
        return matmul(rows.conj(), block)
    if block.shape[1] == 1:  # XLA's product with one column is slow, or adds term by term
        twice = barrier(xp.tile(block.T.conj(), (2, 1)))
        return barrier(xp.inner(rows, twice, precision=HIGHEST))[:, :1].conj()
    return barrier(matmul(rows, barrier(block.conj()))).conj()


def from_rows(rows: Array, weights: Array) -> Array:
    """Q weights. The barriers keep the product plain, the one form that a CPU is fast at."""
    if panels := _panels(rows, weights.shape[1]):
        return xp.hstack([weights.T @ rows[:, panel] for panel in panels]).T
    if on_host() and weights.shape[1] > 4:
        return (weights.T @ rows).T
    if on_host() or not on_cpu():
        return matmul(rows.T, weights)
    return barrier(matmul(barrier(weights.T), rows)).T


def outside_rows(rows: Array, block: Array) -> Array:
    """`project_out`, for a basis that is stored as its transpose."""
    return block - from_rows(rows, along_rows(rows, block))


def is_orthonormal(columns: Array, within: ArrayLike) -> Array:
    """Whether every overlap is within this much of what it should be."""
    errors = inner(columns, columns) - identity(columns.shape[1], columns.dtype)
    return largest(xp.abs(errors)) <= within


def _reduce_all(sums: Sequence[Array] = (), maxima: Sequence[Array] = ()) -> tuple[Array, ...]:
    groups: Any = sums, maxima
    if (shape := (*sums, *maxima)[0].shape)[1:] and max(shape) <= _WRITTEN_OUT:
        found = reduce_columns(sums, maxima)
        groups = found[: len(sums)], found[len(sums) :]
    sums, maxima = ([x.reshape(-1, 1) for x in xs] for xs in groups)
    return tuple(x[0] for x in reduce_columns(sums, maxima))


def largest(a: Array) -> Array:
    """The largest entry, by one kernel."""
    return a.max() if on_host() else _reduce_all(maxima=[a])[0]


def totals(*arrays: Array) -> tuple[Array, ...]:
    """The sums of all the entries of some arrays of one shape, by one kernel."""
    return tuple(x.sum() for x in arrays) if on_host() else _reduce_all(arrays)


def everywhere(condition: Array) -> Array:
    """Whether it holds all over a small array, by one kernel."""
    if on_host() or condition.size <= _UNSPLIT:
        return xp.all(condition)
    return largest(xp.where(condition, 0, xp.float32(1))) == 0


def column_any(condition: Array) -> Array:
    """Whether it holds somewhere in each column, by one kernel."""
    return reduce_columns(maxima=[condition.astype(np.float32)], joint=True)[0] > 0


def running_count(flags: Array) -> Array:
    """The cumulative sum of a short vector of booleans, by one kernel."""
    if on_host():
        return flags.cumsum(dtype=np.int32)
    counted = (lower(len(flags)) & flags).T.astype(np.float32)
    return reduce_columns([counted], joint=True)[0].astype(np.int32)
