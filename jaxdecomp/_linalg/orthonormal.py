"""Orthonormalisation by repeated, shifted Cholesky QR (Fukaya and others, 2020).

It needs only products and a small Cholesky factor, so it batches on every device and costs a
sharded block one small all-reduce per product. It combines columns and never rows, so a row in
small units keeps its digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxdecomp._backend import lazy_select, on_host, repeat, xp
from jaxdecomp._linalg.full import cholesky, inverse_cholesky
from jaxdecomp._linalg.masks import identity, triu
from jaxdecomp._linalg.products import (
    along_rows,
    column_squares,
    everywhere,
    from_rows,
    inner,
    matmul,
    real_diagonal,
    reduce_columns,
    squared,
    totals,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import column_scales, epsilon, inverse_root

_MAX_PASSES = 16
# A column whose squared cosines with the others sum to less than this needs no further pass.
_CLEAN = 1e-6

Project = Callable[[Array], Array]
# The product with B, for orthonormal columns in the inner product xᴴ B y.
Weighted = Callable[[Array], Array]


def unweighted(block: Array) -> Array:
    return block


class Columns(NamedTuple):
    """A block and its product with B. Combining both alike spares a new product."""

    block: Array
    dual: Array | None  # for B = I

    @classmethod
    def of(cls, block: Array, weighted: Weighted) -> "Columns":
        return cls(block, None if weighted is unweighted else weighted(block))

    @property
    def weighted(self) -> Array:
        return self.block if self.dual is None else self.dual

    @property
    def gram(self) -> Array:
        if self.dual is None and self.block.shape[1] == 1:
            return column_squares(self.block)[None].astype(self.block.dtype)
        return inner(self.block, self.weighted)

    def times(self, factor: Array) -> "Columns":
        dual = None if self.dual is None else matmul(self.dual, factor)
        return Columns(matmul(self.block, factor), dual)


class Attempt(NamedTuple):
    columns: Columns
    overlaps: Array  # before the last pass, how far each column was from orthonormal, squared
    again: Array  # whether it needs another pass
    passes: Array

    @classmethod
    def of(cls, columns: Columns, shape: tuple[int, ...] = ()) -> "Attempt":
        """`shape` is that of the overlaps. By default there is one for the whole block."""
        return cls(columns, xp.zeros(shape, columns.block.real.dtype), xp.bool_(True), xp.int32(0))

    def followed_by(self, columns: Columns, overlaps: Array, again: Array) -> "Attempt":
        return Attempt(columns, overlaps, again & (self.passes + 1 < _MAX_PASSES), self.passes + 1)


def orthonormalize(
    block: Array, seed: Array, project: Project | None = None, weighted: Weighted = unweighted
) -> Array:
    """Orthonormal columns that span `block`, less whatever `project` takes out."""
    return cholesky_qr(block / column_scales(block), seed, project, weighted)


def cholesky_qr(
    block: Array, seed: Array, project: Project | None = None, weighted: Weighted = unweighted
) -> Array:
    """The same, for columns whose squares do not overflow. One whose squares underflow is lost.

    The result always has full rank. Each pass adds noise to rough columns, below their rounding,
    and where the block has lost rank the next passes magnify that into fresh random directions.
    Columns that are nearly orthogonal take one pass, which keeps their tiny entries accurate.
    """

    def one_pass(state: Attempt) -> Attempt:
        block = _stirred(state, _is_rough(state.overlaps), seed, unweighted).block
        columns = Columns.of(project(block) if project else block, weighted)
        margin = 32 * block.shape[1] + len(block) ** 0.5
        factor, overlaps, squares = _by_cholesky(columns, margin)
        # What a pass takes from a column leaves its own rounding error behind.
        is_clean = overlaps <= _CLEAN
        if project:
            is_clean &= (squares > 0.25) & (state.passes > 0)
        columns = Columns(columns.block, None).times(factor)
        return state.followed_by(columns, overlaps, ~everywhere(is_clean))

    first = Attempt.of(Columns(block, None), block.shape[1:])
    return until_smooth(one_pass, first).block


def until_smooth(one_pass: Callable[[Attempt], Attempt], first: Attempt) -> Columns:
    return repeat(lambda state: state.again, one_pass, first).columns


def reorthogonalize(seed: Array, rows: Array, weighted: Weighted, state: Attempt) -> Attempt:
    """One pass, with one library call, on a block that has been projected off the `rows` once."""
    (length, width), most = state.columns.block.shape, epsilon(state.overlaps.dtype) ** (2 / 3)
    columns = _stirred(state, state.overlaps > most, seed, weighted)
    columns = columns.times(_by_cholesky(columns, 4 * width + length**0.5)[0])
    outside = columns.block - from_rows(rows, along_rows(rows, columns.weighted))
    columns, overlaps = _by_series(Columns.of(outside, weighted), most)
    return state.followed_by(columns, overlaps, overlaps > most)


def _stirred(state: Attempt, needed: Array, seed: Array, weighted: Weighted) -> Columns:
    block = state.columns.block
    if on_host() and not needed.any():
        return state.columns
    noise = random_block(fold(seed, state.passes), (len(block), block.shape[1]), block.dtype)
    return Columns.of(xp.where(needed, block + epsilon(block.dtype) / 8 * noise, block), weighted)


def _is_rough(overlaps: Array) -> Array:
    """For each column, whether it may depend on those before it."""
    return overlaps > 0.125 / len(overlaps)


def _by_cholesky(columns: Columns, margin: float) -> tuple[Array, Array, Array]:
    """The factor of a pass, with a shift of `margin` eps for each rough column.

    Also for each column, its squared cosines with those before it, summed, and its squared norm.
    """
    gram = columns.gram
    eye, squares = identity(len(gram), gram.dtype), real_diagonal(gram)
    unit = inverse_root(squares)
    gram = gram * unit * unit[:, None]
    # A pass over nearly orthogonal columns leaves them orthonormal to rounding.
    (overlaps,) = reduce_columns([triu(squared(gram - eye))])
    gram += eye * _is_rough(overlaps)[None] * (margin * epsilon(gram.dtype))
    factor = _inverse_factor(gram)
    if columns.dual is not None:  # near the null space of B, the products cancel, and err by more
        is_indefinite = ~everywhere(xp.isfinite(factor))
        factor = lazy_select(is_indefinite, lambda: _inverse_factor(gram + eye / 16), factor)
    return unit[:, None] * factor, overlaps, squares


def _by_series(columns: Columns, most: float) -> tuple[Columns, Array]:
    """A pass by (I + E)^-½ ≈ I − E/2 + 3E²/8, where Xᴴ X = I + E, and ‖E‖².

    It does nothing if that is above `most`.
    """
    eye = identity(columns.block.shape[1], columns.block.dtype)
    excess = columns.gram - eye
    square = inner(excess, excess)
    (size,) = totals(real_diagonal(square))
    if on_host() and size <= len(eye) * (4 * epsilon(eye.dtype)) ** 2:  # it would only round again
        return columns, size
    return columns.times(eye + xp.where(size > most, 0, 3 / 8 * square - excess / 2)), size


def _inverse_factor(gram: Array) -> Array:
    """L⁻ᴴ for `gram` = L Lᴴ. It is the lower left block of the factor of [[gram, I], [I, ∞]].

    That spares a triangular solve, a second library call that wakes BLAS threads on a CPU.
    """
    width = len(gram)
    if width == 1:
        return inverse_root(gram.real).astype(gram.dtype)
    if width > (8 if on_host() else 64):
        return inverse_cholesky(gram)
    eye = identity(width, gram.dtype)
    last = np.concatenate([eye, eye / epsilon(gram.dtype) ** 2], axis=1)
    return cholesky(xp.concatenate([xp.concatenate([gram, eye], axis=1), last]))[width:, :width]
