"""The eigenpairs of each run's T, which are the nodes of a Gauss rule (Golub and Welsch, 1969)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array, lax

from jaxdecomp._backend import in_use, mapped, on_host, xp
from jaxdecomp._jax.double import has_more_digits, in_double
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.products import matmul, reduce_columns
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._quadrature.heights import Heights
from jaxdecomp._quadrature.recurrence import Run
from jaxdecomp._rounding import FLOOR, NULL

# Under JAX, T is padded to the next of these sizes. The first two leave a CPU's BLAS threads
# asleep, and the first repays its compile time only for several columns.
_SIZES = (24, 60, 170, 400, 900, 2048)
# On an accelerator, columns are decomposed together up to this many entries.
_AT_ONCE = 2**21


class Nodes(NamedTuple):
    """Each is (nodes, columns). The values descend; padding repeats the last, with no weight."""

    values: Array
    first: Array  # the first entries of their vectors, whose squares are the weights
    last: Array  # the last entries, times the β that follows: their residuals
    sizes: Array  # the part of ‖T‖ that each value feels

    @classmethod
    def blank(cls, run: Run) -> "Nodes":
        return cls(*[xp.zeros_like(run.alpha)] * 4)

    def weighted(self, heights: Array) -> Array:
        """For (nodes, columns, c) `heights`, which may be NaN where there is no weight."""
        return xp.where(self.first[..., None] == 0, 0, self.first[..., None] * heights)

    def status(self, f: Heights, heights: Array) -> Array:
        """Whether f is finite at the ends. Nodes inside may lie in a gap, until the run is over."""
        is_end = (self.values == self.values[0]) | (self.values == self.values[-1])
        is_over = xp.all(self.last == 0, axis=0)
        return f.status(self.values, heights, (self.first != 0) & (is_end | is_over))


def _tridiagonal(run: Run) -> tuple[Array, Array, Array, Array]:
    """T's diagonal and couplings, the sizes of its rows, and which of those are in use."""
    alpha, beta = in_use(run.alpha, run.depth), in_use(run.beta, run.depth)
    index, behind = xp.arange(len(alpha))[:, None], xp.pad(beta[:-1], ((1, 0), (0, 0)))
    live = (index < run.depth) & ((index == 0) | (behind > 0))
    rows = xp.where(live, xp.abs(alpha) + beta + behind, 0)
    # Padding lies below every value, so that it mixes with none.
    (bound,) = reduce_columns(maxima=[rows], joint=True)
    diagonal = xp.where(live, alpha, xp.where(bound > 0, -1.5 * bound, -1))
    return diagonal, xp.where(live, behind, 0), rows, live


def _on_pairs(use: Callable[..., Array], depth: Array, *arrays: Array) -> Array:
    """`use(values, vectors, *rest)` for each column of the diagonals, the couplings and the rest.

    A library errs by eps·‖T‖, which would bias a logarithm. So it works in double precision.
    """
    length, columns = arrays[0].shape

    def at_size(size: int, diagonal: Array, behind: Array, *rest: Array) -> Array:
        offsets = xp.arange(size)[:, None] - xp.arange(size)
        lower = xp.where(offsets == 1, 2 * behind[:size, None], 0)  # its Hermitian part counts
        pairs = full_eigh(xp.where(offsets == 0, diagonal[:size], lower))
        return xp.pad(use(*pairs, *(x[:size] for x in rest)), ((0, length - size), (0, 0)))

    def at_depth(point: tuple[Array, tuple[Array, ...]]) -> Array:
        depth, by_column = point[0], [xp.swapaxes(x, 0, 1) for x in point[1]]
        if on_host():
            return mapped(partial(at_size, length))(*by_column)
        sizes = [*(size for size in _SIZES[columns < 4 :] if 1.2 * size < length), length]
        rung = sum(((depth > size).astype(xp.int32) for size in sizes[:-1]), xp.int32(0))
        rungs = [partial(at_size, size) for size in sizes]
        if on_cpu():  # its library takes one at a time anyway
            return mapped(partial(lax.switch, rung, rungs), sequential=True)(*by_column)
        together = [
            mapped(f, columns * size**2 > _AT_ONCE) for f, size in zip(rungs, sizes, strict=True)
        ]
        return lax.switch(rung, together, *by_column)

    return xp.swapaxes(in_double(at_depth, (depth, arrays)), 0, 1)


def nodes_of(run: Run, f: Heights) -> Nodes:
    diagonal, behind, rows, live = _tridiagonal(run)

    def parts(values: Array, vectors: Array, rows: Array, couplings: Array) -> Array:
        sums = couplings[:, None] * vectors, rows[:, None] * vectors**2
        return xp.stack([values, vectors[0], *reduce_columns(sums, joint=True)], axis=1)

    couplings = xp.where(xp.arange(len(rows))[:, None] == run.depth - 1, run.beta[: len(rows)], 0)
    found = _on_pairs(parts, run.depth, diagonal, behind, rows, couplings)
    values, first, last, sizes = xp.moveaxis(found, 2, 0)
    lowest, bound = reduce_columns(maxima=(xp.where(live, -values, -xp.inf), rows), joint=True)
    values, eps = xp.where(live, values, -lowest), epsilon(values.dtype)
    sizes = xp.where(live, sizes, 0) + (eps if has_more_digits(values) else 1) * bound
    # A value that is rounding error reaches f as zero, as it does in `reconstruct`.
    distance = xp.abs(values + f.shift)
    null = distance <= NULL * eps * xp.maximum(sizes, f.felt)
    null |= (distance <= 2 * FLOOR * eps * bound) & xp.isnan(f(values))
    live &= run.lengths > 0
    return Nodes(
        xp.where(null, -f.shift, values),
        xp.where(live, first, 0),
        xp.where(live, last, 0),
        xp.where(null, xp.maximum(sizes, f.felt), sizes),
    )


def coefficients(run: Run, nodes: Nodes, heights: Array) -> Array:
    """g(T) e₁, for the (nodes, columns, c) `heights` of some functions g."""

    def combine(values: Array, vectors: Array, heights: Array) -> Array:
        return matmul((vectors * vectors[0]).astype(heights.dtype), heights)

    heights = xp.where(nodes.first[..., None] == 0, 0, heights)
    return _on_pairs(combine, run.depth, *_tridiagonal(run)[:2], heights)
