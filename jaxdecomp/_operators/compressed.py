"""A sparse matrix on the host, where SciPy multiplies."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.products import squared
from jaxdecomp._operators.base import Operator
from jaxdecomp._threads import MAX_PARTS, in_parallel

# SciPy adds term by term, and on repeated values that error grows with their number. So a row with
# more than the first of these many entries is summed in pieces of the second.
_SHORT_SUM, _PIECE = 128, 16

# A thread takes a band of rows with about this many entries, or more if that makes too many.
_BAND = 2**17
# Up to this many columns, SciPy is quicker with one at a time.
_NARROW = 4

Product = Callable[[Any], Any]


def _in_pieces(matrix: Any, longest: int = _SHORT_SUM) -> Product:
    """The product with a CSR matrix, with its long rows summed as trees."""
    starts, lengths = matrix.indptr, np.diff(matrix.indptr)
    if lengths.max() <= longest:
        return matrix.__matmul__
    counts = np.where(lengths > longest, -(-lengths // _PIECE), 1)
    firsts = np.cumsum(counts) - counts
    places = np.arange(counts.sum()) - np.repeat(firsts, counts)
    cuts = np.append(np.repeat(starts[:-1], counts) + _PIECE * places, starts[-1]).astype(
        starts.dtype
    )
    cut = scipy.sparse.csr_array(
        (matrix.data, matrix.indices, cuts), (len(places), matrix.shape[1])
    )
    is_long = counts > 1
    members = np.flatnonzero(np.repeat(is_long, counts))
    layout = np.ones(len(members), matrix.dtype), members, np.append(0, np.cumsum(counts[is_long]))
    sums = scipy.sparse.csr_array(layout, (is_long.sum(), len(places)))
    of_sums = _in_pieces(sums, _PIECE)

    def product(block: Any) -> Any:
        pieces = cut @ block
        image = pieces.take(firsts, axis=0)
        image[is_long] = of_sums(pieces)
        return image

    return product


def _in_bands(matrix: Any, most: int) -> Product:
    """The same, by up to so many bands of rows, which threads share out."""
    count, bands = min(2 ** (matrix.nnz // _BAND).bit_length() // 2, most), [(np.s_[:], matrix)]
    if count > 1:
        cuts = np.searchsorted(matrix.indptr, np.arange(1, count) * (matrix.nnz / count))
        edges = np.unique([0, *cuts, matrix.shape[0]])
        bands = [(rows, matrix[rows]) for rows in map(slice, edges, edges[1:])]
    products = [(rows, _in_pieces(band)) for rows, band in bands]

    def product(block: Any) -> Any:
        order: Any = "F" if block.shape[1] <= _NARROW else "C"
        block, dtype = np.asarray(block, order=order), np.result_type(matrix.dtype, block)
        image = np.empty((matrix.shape[0], block.shape[1]), dtype, order)

        def fill(band: tuple[slice, Product]) -> None:
            rows, times = band
            for columns in range(block.shape[1]) if order == "F" else [np.s_[:]]:
                image[rows, columns] = times(block[:, columns])

        in_parallel(fill, products)
        return image

    return product


@pytree
class Compressed(Operator):
    matrix: Any
    threaded: bool = static(default=False)  # where its products outweigh those of BLAS

    def _product(self, matrix: Any) -> Product:
        return _in_bands(matrix, MAX_PARTS if self.threaded else 1)

    @functools.cached_property
    def _forward(self) -> Product:
        return self._product(self.matrix)

    @functools.cached_property
    def _backward(self) -> Product:
        return self._product(self.matrix.T.tocsr())

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def matmul(self, block: Array) -> Array:
        return self._forward(block)

    def rmatmul(self, block: Array) -> Array:
        return self._backward(block.conj()).conj()

    def entries(self) -> Array:
        return self.matrix.toarray()

    def compressed(self) -> Any:
        """A copy, since SciPy sorts and sums entries in place."""
        matrix = self.matrix.copy()
        matrix.sum_duplicates()
        return matrix

    def squared_norm(self, factor: Array, flipped: bool) -> Array:
        return xp.sum(squared(self.compressed().data * factor))
