"""Data with its columns centred and scaled and its rows weighted, without a centred copy.

Both classes stand for Z = row · (X − offset) · column, where `row` is (n, 1) and the other two
are (1, d). Rows whose factor is zero are dropped, whatever they hold.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
from jax import Array

from jaxdecomp._backend import (
    on_host,
    stored,
    xp,
)
from jaxdecomp._jax.platform import by_platform
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.products import column_dots, column_squares, inner, matmul, squared
from jaxdecomp._linalg.scaling import power_of_two, reciprocal
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.dense import CACHED_ENTRIES, Dense, sum_over_slabs
from jaxdecomp._operators.sparse import Sparse

Elementwise = Callable[[Array], Array]


def _is_neutral(row: Array, value: int) -> bool:
    """Whether the host, which fuses nothing, can spare a pass over the data."""
    return on_host() and bool((row == value).all())


@pytree
class CentredDense(Dense):
    """`origin`, a typical row, comes off first. That is exact, however large the mean."""

    origin: Array
    offset: Array
    row: Array
    column: Array
    weighted: bool = static()  # if not, no row is dropped and all weigh 1
    centred: bool = static(default=False)  # whether `offset` holds the columns' means

    def unweighted(self) -> Array:
        deviations = self.matrix - self.origin
        if not _is_neutral(self.offset, 0):
            deviations -= self.offset  # in place, on the host
        deviations = xp.where(self.row != 0, deviations, 0) if self.weighted else deviations
        if not _is_neutral(self.column, 1):
            deviations *= self.column
        return deviations

    def entries(self) -> Array:
        if not self.weighted:  # all rows have one factor
            return dataclasses.replace(self, column=self.column * self.row[:1]).unweighted()
        entries = self.unweighted()
        entries *= self.row
        return entries

    def recentred(self) -> Dense:
        """The rows' factors are orthogonal to every centred column."""
        entries = self.entries()
        if self.centred:
            entries -= self.row * (inner(self.row, entries) * reciprocal(column_squares(self.row)))
        return Dense(entries, spread=self.spread)

    def column_sums(self, weights: Sequence[Array], fs: Sequence[Elementwise]) -> list[Array]:
        """Σᵢ weightᵢ f(zᵢⱼ) for each pair, with the rows' own factors left out of z."""
        (count, width), size = self.shape, max(CACHED_ENTRIES // self.shape[1], 2)

        def whole(weights: Array, f: Elementwise) -> Array:
            terms = f(self.unweighted())
            terms = weights.astype(terms.dtype) * terms if self.weighted else terms
            return xp.sum(terms, axis=0, keepdims=True)

        def of_slab(slab: tuple[CentredDense, Sequence[Array]]) -> list[Array]:
            z = slab[0].unweighted()
            pairs = zip(slab[1], (f(z) for f in fs), strict=True)
            return [matmul(w.T.astype(terms.dtype), terms) for w, terms in pairs]

        def in_slabs(size: int) -> list[Array]:
            return sum_over_slabs(of_slab, (self, weights), count, 0, size)

        if on_host():
            return in_slabs(max(size // 2, 2))
        wholes = [partial(whole, *pair) for pair in zip(weights, fs, strict=True)]
        # A CPU fuses no selection into a sum, and is slow at short sums.
        if self.sharded or not (self.weighted or count < width):
            # Unless each is stored, the sums share a copy.
            return [stored(total) if count > size else total() for total in wholes]
        return by_platform(partial(in_slabs, size), lambda: [total() for total in wholes])


@pytree
class CentredImplicitly(Operator):
    """Centring as a rank-one correction to each product, so that sparse data stays sparse."""

    base: Operator
    stored: Array | None  # for a sparse base: False for entries that repeat a position
    offset: Array
    row: Array
    column: Array

    noisy: ClassVar[bool] = True  # the correction cancels digits

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def matmul(self, block: Array) -> Array:
        block = self.column.T * block
        return self.row * (self.base.matmul(block) - matmul(self.offset, block))

    def rmatmul(self, block: Array) -> Array:
        block = self.row * block
        return self.column.T * (self.base.rmatmul(block) - self.offset.T.conj() * block.sum(axis=0))

    def prepared(self, adjoint: bool = True) -> "CentredImplicitly":
        return dataclasses.replace(self, base=self.base.prepared(adjoint))

    def column_sums(self, weights: Sequence[Array], fs: Sequence[Elementwise]) -> list[Array]:
        """As for dense data."""
        return list(map(self._column_sums, weights, fs))

    def _column_sums(self, weights: Array, f: Elementwise) -> Array:
        if not isinstance(self.base, Sparse):
            unweighted = dataclasses.replace(self, row=xp.ones_like(self.row))
            return unweighted.by_columns(lambda z: xp.sum(weights * f(z), axis=0, keepdims=True))
        sparse, offset, column = self.base, self.offset[0], self.column[0]
        assert self.stored is not None
        weight = xp.where(self.stored, sparse.at_rows(weights[:, 0]), 0)
        terms = f((sparse.data - sparse.at_columns(offset)) * sparse.at_columns(column))
        absent = _absent_weight(sparse, self.stored, weights[:, 0])
        present = sparse.sum_by_column(weight.astype(terms.dtype) * terms)
        return (present + absent.astype(terms.dtype) * f(-offset * column))[None]

    def row_squares(self) -> Array:
        """Σⱼ |zᵢⱼ|², for rows whose factors are 1."""
        if not isinstance(self.base, Sparse):
            return Scaled(self, xp.ones((), self.dtype), True).by_columns(
                lambda z: column_dots(z, z)[None]
            )[0]
        sparse, offset, column = self.base, self.offset[0], self.column[0]
        assert self.stored is not None
        absent = squared(offset * column)
        terms = squared((sparse.data - sparse.at_columns(offset)) * sparse.at_columns(column))
        terms = xp.where(self.stored, terms - sparse.at_columns(absent), 0)
        return xp.sum(absent) + sparse.adjoint().count_by_column(terms)


Centred = CentredDense | CentredImplicitly


def _absent_weight(sparse: Sparse, stored: Array, weights: Array) -> Array:
    """For each column, the weight of the rows that have no entry in it.

    In a nearly full column that is a small difference of large sums, and it multiplies the squared
    mean. So the weights' leading digits are summed as integers.
    """

    if on_host() and (weights == weights[0]).all():
        counts = np.bincount(sparse.columns[stored], minlength=sparse.size[1])
        return weights[0] * (len(weights) - counts).astype(weights.dtype)

    def spread(per_row: Array) -> Array:
        return xp.where(stored, sparse.at_rows(per_row), 0)

    absent, unit = xp.zeros((), weights.dtype), power_of_two(xp.max(xp.abs(weights)))
    for _ in range(2):
        unit = unit / 2 ** max(30 - len(weights).bit_length(), 0)
        digits = (weights / unit).astype(xp.int32)
        missing = digits.sum(dtype=xp.int32) - sparse.count_by_column(spread(digits))
        absent = absent + unit * missing.astype(unit.dtype)
        weights = weights - unit * digits.astype(unit.dtype)
    return absent + (weights.sum() - sparse.sum_by_column(spread(weights)))
