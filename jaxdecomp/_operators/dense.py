"""Operators that hold every entry."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array, lax

from jaxdecomp._backend import (
    barrier,
    branch,
    get_rows,
    loop,
    on_host,
    xp,
)
from jaxdecomp._jax.platform import by_platform, on_cpu
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.rules import with_tangent
from jaxdecomp._linalg.products import adjoint, diagonal, from_rows, inner, matmul, squared
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._threads import parallel_sum, threads_at_hand

_SLAB_LENGTH = 2048
CACHED_ENTRIES = 2**18
_PANEL_WIDTH = 192
# From this size on, XLA can take ten times as long to multiply one column as to multiply four.
_PADDED_FROM = 64

# Above this many entries, the time of a branch is lost in that of a product.
_MAX_COPIED = 2**28
# Up to this many, a complex matrix is copied into its real and imaginary parts.
_MAX_SPLIT = 2**26


def _times(matrix: Array, block: Array) -> Array:
    is_slow = block.shape[1] == 1 and min(matrix.shape) >= _PADDED_FROM and on_cpu()
    if is_slow and not xp.iscomplexobj(matrix) and not on_host():
        return matmul(matrix, xp.pad(block, ((0, 0), (0, 3))))[:, :1]
    return matmul(matrix, block)


def _adjoint_times(matrix: Array, block: Array) -> Array:
    if on_host() or 8 * block.shape[1] > matrix.shape[1]:
        return inner(matrix, block)
    return from_rows(matrix, block.conj()).conj()


@pytree
class Dense(Operator):
    """An array. Subclasses redefine `entries`, from leaves that broadcast against `matrix`."""

    matrix: Array
    spread: bool = static(default=False, kw_only=True)  # over several devices, perhaps

    storage: ClassVar = "array"

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]

    @property
    def sharded(self) -> bool:
        return self.spread

    def matmul(self, block: Array) -> Array:
        return _times(self.entries(), block)

    def rmatmul(self, block: Array) -> Array:
        return _adjoint_times(self.entries(), block)

    def prepared(self, adjoint: bool = True) -> "Dense":
        matrix = self.entries()
        is_slow = xp.iscomplexobj(matrix) and on_cpu() and not on_host()
        if is_slow and not self.sharded and _PADDED_FROM**2 <= matrix.size <= _MAX_SPLIT:
            return _Split(matrix, _interleaved(matrix))
        return Dense(matrix, spread=self.spread)

    def entries(self) -> Array:
        return self.matrix

    def is_cheap_to_copy(self) -> bool:
        most = CACHED_ENTRIES * 4 if on_cpu() else _MAX_COPIED
        return on_host() or (not self.sharded and self.matrix.size <= most)

    def copied(self, f: Callable[[Array], Array]) -> "Dense":
        return Dense(f(self.entries()))

    def diagonal(self) -> Array:
        return (xp.diagonal if self.sharded else diagonal)(self.entries())

    def shifted(self, shift: Array) -> "Dense":
        return self.map_entries(lambda i, j, entry: xp.where(i == j, entry - shift, entry))

    def map_entries(self, f: Callable[[Array, Array, Array], Array]) -> "Dense":
        rows, columns = xp.indices(self.shape, xp.int32, sparse=True)
        return Dense(f(rows, columns, self.entries()), spread=self.spread)

    def squared_norm(self, factor: Array, flipped: bool) -> Array:
        def total(view: Scaled) -> Array:
            return xp.sum(squared(view.entries()))

        view, size = Scaled(self, factor), max(CACHED_ENTRIES // self.shape[1], 2)
        return (
            total(view)
            if self.sharded or not on_cpu()
            else sum_over_slabs(total, view, self.shape[0], 0, size)
        )

    def gram(self, factor: Array, flipped: bool) -> Array:
        view = Scaled(self, factor, flipped)
        if on_host() or self.sharded or view.shape[0] < 2 * _SLAB_LENGTH:
            return _whole_gram(view)
        return by_platform(lambda: _gram_in_slabs(view), lambda: _whole_gram(view))


def _interleaved(matrix: Array) -> Array:
    """The real and imaginary parts of each column, side by side."""
    is_real = np.array([True, False])
    parts = xp.where(is_real, matrix.real[..., None], matrix.imag[..., None])
    return parts.reshape(len(matrix), -1)


@pytree
class _Split(Dense):
    """On a CPU, XLA multiplies by the parts of a complex A about twice as fast as by A."""

    parts: Array

    def prepared(self, adjoint: bool = True) -> Dense:
        return self

    def matmul(self, block: Array) -> Array:
        real_form = xp.hstack([block.real, block.imag, -block.imag, block.real]).reshape(
            2 * len(block), -1
        )
        return lax.complex(*xp.split(_times(self.parts, barrier(real_form)), 2, axis=1))

    def rmatmul(self, block: Array) -> Array:
        images = _adjoint_times(self.parts, xp.hstack([block.real, block.imag]))
        first, second = xp.split(
            lax.complex(*xp.split(images, 2, axis=1)).reshape(self.shape[1], -1), 2, axis=1
        )
        return first - 1j * second


def sum_over_slabs(f: Callable[[Any], Any], tree: Any, length: int, axis: int, size: int) -> Any:
    """`f(tree)`, for an `f` that sums along one axis of the tree's matrices, `size` at a time.

    Whatever `f` computes from the entries then stays in the cache, and no copy of the matrix is
    made. That pays on one CPU. It would gather a sharded matrix.
    """
    count, remainder = divmod(length, size)
    if count < 2:
        return f(tree)

    @with_tangent(lambda along, *_: along(f))
    def total(tree: Any) -> Any:
        def part(start: Array | int, size: int) -> Any:
            def cut(leaf: Array) -> Array:
                broadcast = leaf.ndim < 2 or leaf.shape[axis] == 1
                return leaf if broadcast else get_rows(leaf, start, size, axis)

            return f(jax.tree.map(cut, tree))

        if on_host():
            with threads_at_hand():
                return parallel_sum(lambda x: part(x, size), range(0, length, size))

        def add_slab(index: Array, sums: Any) -> Any:
            return jax.tree.map(xp.add, sums, part(index * size, size))

        return loop(count, add_slab, part(length - remainder, remainder))

    return total(tree)


def _gram_in_slabs(operator: Scaled) -> Array:
    """Aᴴ A for a view of a `Dense` operator. Only the lower triangle is computed."""
    length, width = operator.shape
    count = min(max(width // _PANEL_WIDTH, 1), 3)
    edges = [width * i // count for i in range(count + 1)]

    def lower_panels(slab: Scaled) -> list[Array]:
        entries = barrier(slab.entries())
        if count == 1:
            return [inner(entries, entries)]
        rows = barrier(adjoint(entries))
        return [matmul(rows[first:], entries[:, first:end]) for first, end in pairwise(edges)]

    panels = sum_over_slabs(lower_panels, operator, length, int(operator.flipped), _SLAB_LENGTH)
    lower = xp.hstack([xp.pad(x, ((width - len(x), 0), (0, 0))) for x in panels])
    return xp.where(xp.tri(width, dtype=bool), lower, adjoint(lower))


def _whole_gram(operator: Scaled) -> Array:
    def square(matrix: Array) -> Array:
        return matmul(matrix, adjoint(matrix)) if operator.flipped else inner(matrix, matrix)

    factor, entries = operator.factor.astype(operator.dtype), operator.base.entries()
    if not on_cpu() and operator.base.is_cheap_to_copy():
        return square(entries * factor)
    # Scaling first copies the matrix, so it is done only where squares would leave the range.
    extreme = xp.abs(xp.log2(operator.factor)) > 30
    return branch(extreme, lambda: square(entries * factor), lambda: square(entries) * factor**2)
