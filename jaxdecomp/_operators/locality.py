"""Numbering the nodes of a sparse graph so that neighbours lie close together.

A product gathers one row of the block per stored entry. In a mesh or a neighbour graph that is
numbered at random, each of those misses the cache; in breadth-first order few do.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse.csgraph

from jaxdecomp._operators.convert import canonical_csr

# Rows this far apart in a block no longer share a CPU's second-level cache.
_FAR = 4096


class Numbering(NamedTuple):
    nodes: np.ndarray  # the old number of each node, in the new order
    places: np.ndarray  # its inverse


def renumbered(a: Any, b: Any) -> tuple[Any, Any, Numbering | None]:
    """P A Pᵀ, P B Pᵀ and P, for square SciPy matrices that gain by it. Others stay as they are."""
    given = [a] if b is None else [a, b]
    if not all(scipy.sparse.issparse(x) and x.shape == a.shape[:1] * 2 and x.nnz for x in given):
        return a, b, None
    a, n = canonical_csr(a), a.shape[0]
    lengths = np.diff(a.indptr)

    def mean_distance(places: np.ndarray) -> float:
        return np.abs(np.repeat(places, lengths) - places.take(a.indices)).mean()

    places = np.arange(n, dtype=np.int32)
    distance = mean_distance(places)
    if distance < _FAR:
        return a, b, None
    pattern = scipy.sparse.csr_array((np.ones(a.nnz), a.indices, a.indptr), a.shape)
    reached, _ = scipy.sparse.csgraph.breadth_first_order(pattern, np.argmax(lengths))
    nodes = np.append(reached, np.delete(places, reached))
    places[nodes] = np.arange(n)
    if mean_distance(places) > distance / 4:
        return a, b, None
    return (
        a[nodes][:, nodes],
        None if b is None else canonical_csr(b)[nodes][:, nodes],
        Numbering(nodes, places),
    )
