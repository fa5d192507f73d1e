"""The covariance of a table on the host, by one pass in double precision.

It holds squares, which costs the small variances their digits. That leaves enough for single
precision, unless outliers or dependent columns spread the variances over about nine decades.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxdecomp._jax import dispatch
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.dense import CACHED_ENTRIES
from jaxdecomp._threads import parallel_sum, threads_at_hand

# Beyond this many columns, double precision costs more than the passes that it spares.
MAX_COLUMNS = 1024
# The origin is a median of about this many rows. It must lie within so many deviations of the mean.
_SAMPLED, _NEAR = 31, 2
# Beyond this factor of 1, squares may leave the range of single precision.
_RANGE = 1e15
# Long sums of equal terms err by up to this share of their size.
SUM_ERROR = 64 * epsilon(np.float64)


class Covariance(NamedTuple):
    origin: np.ndarray  # an entry of each column
    offset: np.ndarray  # from there to the mean
    matrix: np.ndarray  # divided by n


def is_tall_table(x: Any, *beside: Any) -> bool:
    """Whether it is one real array with more rows than columns, in a call that the host takes."""
    is_tall = x.ndim == 2 and len(x) > x.shape[1] > 0
    is_real = x.dtype.kind != "c" and x.dtype.itemsize <= 8
    return is_tall and is_real and dispatch.suits_host((x, beside))


def covariance_of(table: np.ndarray) -> Covariance | None:
    """None for a table that needs more care: one that is not finite, extreme, or badly sampled."""
    count, width = table.shape
    sample = np.sort(table[:: max(count // _SAMPLED, 1)].astype(float), axis=0)
    origin, size = sample[len(sample) // 2], max(CACHED_ENTRIES // 2 // width, 4 * width)

    def sums(first: int) -> np.ndarray:
        rows = table[first : first + size].astype(float)
        rows -= origin
        return np.vstack([rows.T @ rows, np.ones(len(rows)) @ rows])

    with threads_at_hand():
        means = parallel_sum(sums, range(0, count, size)) / count
    offset, matrix = means[-1], means[:-1] - means[-1] * means[-1:].T
    deviations = np.sqrt(matrix.diagonal())
    is_flat = deviations == 0
    is_safe = (deviations + np.abs(origin) < _RANGE) & (is_flat | (deviations > 1 / _RANGE))
    is_safe &= np.abs(offset) <= _NEAR * deviations
    has_underflown = table.itemsize > 4 and (table[:, is_flat] != origin[is_flat]).any()
    return Covariance(origin, offset, matrix) if is_safe.all() and not has_underflown else None
