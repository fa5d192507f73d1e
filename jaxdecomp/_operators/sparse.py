"""Sparse operators, and the row layout that makes their products fast."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxdecomp._backend import (
    batch_max,
    constant,
    get_rows,
    loop,
    on_host,
    stored,
    when,
    xp,
)
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.rules import Along, with_tangent
from jaxdecomp._linalg.products import as_double, everywhere, matmul, squared
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.compressed import Compressed

# An accelerator keeps the last axis apart, or it would cut that up again in each product.
Slots = Array | tuple[Array, ...]

_MAX_WIDTH = 32
_CHUNKS_PER_STEP = 1024
_RUN = 64  # chunks that are summed before a scatter


def _take(array: Array, index: Array) -> Array:
    if on_host():
        return array.take(index, axis=0)
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sorting(index: Array, known: Array | None) -> Array:
    """The permutation that sorts `index`, unless it is `known` already."""
    if known is not None:
        return known
    as_it_is = xp.arange(len(index), dtype=index.dtype)
    unsorted = ~everywhere(index[1:] >= index[:-1])
    return when(unsorted, lambda: xp.argsort(index, stable=False).astype(index.dtype), as_it_is)


def _add_at(total: Array, index: Array, terms: Array) -> Array:
    if on_host():
        np.add.at(np.asarray(total), index, terms)
        return total
    return total.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_into(length: int, index: Array, terms: Array) -> Array:
    return _add_at(xp.zeros((length, *terms.shape[1:]), terms.dtype), index, terms)


@pytree
class Sparse(Operator):
    """Entries by coordinate. Duplicates add up; padding has value 0 and indices in range."""

    data: Array
    rows: Array
    columns: Array
    size: tuple[int, int] = static()
    # Permutations that sort the entries, where the host could find them; XLA sorts slowly.
    row_order: Array | None = None
    column_order: Array | None = None
    sorted_by_row: bool = static(default=False)
    unique: bool = static(default=False)  # no position is stored twice

    storage: ClassVar = "sparse"

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.data.shape[:-1]

    def adjoint(self) -> "Sparse":
        size = self.size[1], self.size[0]
        return Sparse(self.data.conj(), self.columns, self.rows, size, self.column_order)

    def matmul(self, block: Array) -> Array:
        if on_host():
            matrix = scipy.sparse.coo_array(
                (as_double(self.data), (self.rows, self.columns)), self.size
            )
            return (matrix @ block).astype(np.result_type(self.dtype, block))
        return _sum_into(self.size[0], self.rows, self.data[:, None] * self.at_columns(block))

    def rmatmul(self, block: Array) -> Array:
        return self.adjoint().matmul(block)

    def entries(self) -> Array:
        if on_host():
            return self.compressed().toarray()
        return xp.zeros(self.size, self.dtype).at[self.rows, self.columns].add(self.data)

    def compressed(self) -> Any:
        if not self.sorted_by_row:
            return scipy.sparse.csr_array((self.data, (self.rows, self.columns)), self.size)
        starts = np.searchsorted(self.rows, np.arange(self.size[0] + 1, dtype=np.int32))
        return scipy.sparse.csr_array((self.data, self.columns, starts.astype(np.int32)), self.size)

    def prepared(self, adjoint: bool = True) -> Operator:
        if on_host():
            return Compressed(self.compressed(), threaded=True)
        # XLA drops the adjoint's layout, and its sort, where nothing uses it.
        fixed = constant(self)
        return _Packed(self, _pack(fixed), _pack(fixed.adjoint()) if adjoint else None)

    def diagonal(self) -> Array:
        return self.count_by_column(xp.where(self.rows == self.columns, self.data, 0))

    def shifted(self, shift: Array) -> "Sparse":
        """A row's stored diagonal entries share the shift, so every row must have one."""
        on_diagonal = ((self.rows == self.columns) & (self.data != 0)).astype(self.dtype)
        shares = on_diagonal / self.at_rows(xp.maximum(self.count_by_column(on_diagonal).real, 1))
        return dataclasses.replace(self, data=self.data - shift * shares)

    def squared_norm(self, factor: Array, flipped: bool) -> Array:
        return xp.sum(squared(self.without_duplicates()[0].data * factor))

    def map_entries(self, f: Callable[[Array, Array, Array], Array]) -> "Sparse":
        return dataclasses.replace(self, data=f(self.rows, self.columns, self.data))

    def at_rows(self, per_row: Array) -> Array:
        """For each stored entry, the number that belongs to its row."""
        return _take(per_row, self.rows)

    def at_columns(self, per_column: Array) -> Array:
        return _take(per_column, self.columns)

    def count_by_column(self, terms: Array) -> Array:
        """The sum in each column of `terms`, one per stored entry, where they add exactly."""
        return _sum_into(self.size[1], self.columns, terms)

    def sum_by_column(self, terms: Array) -> Array:
        """The same for any terms.

        A scatter adds one by one, and on repeated values its error grows with their number. So
        runs of about √rows terms are summed first.
        """
        if on_host():
            return self.count_by_column(as_double(terms)).astype(terms.dtype)
        order = _sorting(self.columns, self.column_order)
        entries, run = len(order), math.isqrt(self.size[0]) + 1
        runs = xp.arange(entries, dtype=self.columns.dtype) // run
        slots, count = self.columns + _sum_into(entries, order, runs), self.size[1] + entries // run
        owners = xp.zeros(count, slots.dtype).at[slots].set(self.columns)
        return _sum_into(self.size[1], owners, _sum_into(count, slots, terms))

    def without_duplicates(self) -> tuple["Sparse", Array]:
        """The same matrix with each position summed into one entry, and a mask of those."""
        if self.unique:
            return self, xp.ones(len(self.data), bool)
        if on_host():
            summed = self.compressed().tocoo(copy=True)
            summed.sum_duplicates()
            unique = Sparse(summed.data, summed.row, summed.col, self.size, unique=True)
            return unique.without_duplicates()
        rows, columns, data = lax.sort((self.rows, self.columns, self.data), num_keys=2)
        first = (xp.diff(rows, prepend=-1) != 0) | (xp.diff(columns, prepend=-1) != 0)
        owner = lax.cummax(xp.where(first, xp.arange(len(data)), 0))
        data = xp.zeros_like(data).at[owner].add(data)
        return Sparse(data, rows, columns, self.size, sorted_by_row=True), first


class _Layout(NamedTuple):
    """Rows cut into chunks of one width, so that a product gathers instead of scattering.

    Each row's first chunk is in `head`, in row order. Further chunks of long rows are in `tail`,
    which has room for the worst case; a CPU visits only the `tail_steps` groups in use.
    """

    head: tuple[Slots, Slots]  # data and columns, each (rows, width)
    tail: tuple[Slots, Slots]  # the same, each (groups, chunks, width)
    tail_rows: Array
    tail_steps: Array


def _running_sums(counts: Array) -> Array:
    """By doubling, in one loop. XLA's own cumulative sum compiles a dozen kernels."""
    places = xp.arange(len(counts), dtype=counts.dtype)

    def double(index: Array, sums: Array) -> Array:
        earlier = places - (1 << index)
        return sums + xp.where(earlier >= 0, _take(sums, xp.maximum(earlier, 0)), 0)

    return loop(len(counts).bit_length(), double, counts)


def _pack(matrix: Sparse) -> _Layout:
    row_count, entries = matrix.size[0], len(matrix.data)
    rows, columns, data = matrix.rows, matrix.columns, matrix.data
    if not matrix.sorted_by_row:
        order = _sorting(rows, matrix.row_order)
        columns, data = _take(columns, order), _take(data, order)
    width = min(math.ceil(1.2 * entries / row_count), _MAX_WIDTH)
    lengths = _sum_into(row_count, rows, xp.ones_like(rows))
    ends = _running_sums(lengths)
    starts = ends - lengths

    def chunks(first: Array, end: Array) -> tuple[Slots, Slots]:
        position = first[..., None] + xp.arange(width, dtype=rows.dtype)
        clipped = xp.minimum(position, entries - 1)
        inside = position < end[..., None]
        found = xp.where(inside, _take(data, clipped), 0), _take(columns, clipped)
        return found if on_cpu() else (_slots(found[0]), _slots(found[1]))

    extra = xp.maximum(lengths - 1, 0) // width
    extra_ends = _running_sums(extra)
    per_step = min(_CHUNKS_PER_STEP, (entries // width // _RUN + 1) * _RUN)
    slot = xp.arange(math.ceil((entries // width + 1) / per_step) * per_step, dtype=rows.dtype)
    slot = slot.reshape(-1, per_step)
    # Slots past the last chunk fall to the last row, beyond its end, and so come out empty.
    owner = xp.minimum(xp.searchsorted(extra_ends, slot, side="right"), row_count - 1)
    number = slot - (extra_ends - extra)[owner] + 1
    tail = chunks(starts[owner] + number * width, ends[owner])
    owner = xp.where(slot < extra_ends[-1], owner, slot % row_count)  # or their sums would queue
    return _Layout(chunks(starts, ends), tail, owner, -(-extra_ends[-1] // per_step))


def _slots(x: Slots) -> tuple[Array, ...]:
    return x if isinstance(x, tuple) else tuple(x[..., j] for j in range(x.shape[-1]))


def _chunk_sums(chunks: tuple[Slots, Slots], block: Array) -> Array:
    # Unrolled, the gathers fuse into one loop. A sum over an axis would store them all first.
    pairs = zip(_slots(chunks[0]), _slots(chunks[1]), strict=True)
    terms = [entry[..., None] * _take(block, column) for entry, column in pairs]
    return sum(terms[1:], terms[0])


def _presummed(rows: Array, sums: Array) -> Array:
    """In each run of chunks, the first takes the sums of all that are in its row.

    A scatter adds one by one, so a hub's large diagonal would round its other chunks away.
    """
    rows, runs = rows.reshape(-1, _RUN, 1), sums.reshape(-1, _RUN, sums.shape[-1])
    is_with_first = rows == rows[:, :1]
    first = matmul(is_with_first.mT.astype(sums.dtype), runs)
    is_first = (np.arange(_RUN) == 0)[None, :, None]
    return xp.where(is_first, first, xp.where(is_with_first, 0, runs)).reshape(sums.shape)


def _product(layout: _Layout, block: Array) -> Array:
    def add_tail(pick: Callable[[Array], Array], total: Array) -> Array:
        # The sums are stored, or their gathers do not fuse.
        sums = stored(lambda: _chunk_sums(jax.tree.map(pick, layout.tail), block))
        rows = pick(layout.tail_rows)
        return _add_at(total, rows, _presummed(rows, sums))

    def add_group(index: Array, total: Array) -> Array:
        return add_tail(lambda x: get_rows(x, index, 1)[0], total)

    head = _chunk_sums(layout.head, block)
    if not on_cpu():
        return add_tail(lambda x: x, head)
    return loop(batch_max(layout.tail_steps), add_group, head)


def _plain_tangent(along: Along, *_: Any) -> Array:
    return along(lambda source, layout, block: source.matmul(block))


@with_tangent(_plain_tangent)
def _packed_product(source: Sparse, layout: _Layout, block: Array) -> Array:
    """`source.matmul(block)`. Derivatives take the plain product, which JAX can transpose."""
    return _product(layout, block)


@pytree
class _Packed(Operator):
    source: Sparse
    forward: _Layout
    backward: _Layout | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def matmul(self, block: Array) -> Array:
        return _packed_product(self.source, self.forward, block)

    def rmatmul(self, block: Array) -> Array:
        if self.backward is None:
            return self.source.rmatmul(block)
        return _packed_product(self.source.adjoint(), self.backward, block)

    def entries(self) -> Array:
        return self.source.entries()

    def squared_norm(self, factor: Array, flipped: bool) -> Array:
        return self.source.squared_norm(factor, flipped)
