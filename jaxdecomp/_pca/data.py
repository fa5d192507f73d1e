"""Samples and weights from the user, and their centring."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import JAXSparse

from jaxdecomp._backend import (
    barrier,
    constant,
    select,
    xp,
)
from jaxdecomp._linalg.products import everywhere, squared
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal, root
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.centred import Centred, CentredDense, CentredImplicitly, Elementwise
from jaxdecomp._operators.convert import (
    as_array,
    as_numbers,
    as_operator,
    canonical_csr,
    working_dtype,
)
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.sparse import Sparse
from jaxdecomp._status import Status, fault, first_fault

_FAINT = 1e-3
# With a smaller root of a weight, the square of a deviation in that row could overflow.
_LEAST_ROOT = 1e-15


class Data(NamedTuple):
    """Samples in rows. `low` is what narrowing to the working dtype took from each entry."""

    operator: Operator
    low: Array | None


def is_array_like(x: Any) -> bool:
    return not (isinstance(x, Operator | JAXSparse) or scipy.sparse.issparse(x) or callable(x))


def as_data(x: Any) -> Data:
    if scipy.sparse.issparse(x):
        exact = canonical_csr(x.astype(np.float64) if x.dtype.kind in "iu" else x)
        operator = as_operator(exact.astype(working_dtype(x.dtype), copy=False))
        return Data(operator, _narrowed_away(exact.data, operator.dtype))
    if not is_array_like(x):
        return Data(as_operator(x), None)
    numbers = as_numbers(x)
    operator = as_operator(numbers)
    return Data(operator, _narrowed_away(numbers, operator.dtype))


def is_narrowed(given: np.dtype, working: np.dtype) -> bool:
    return given.itemsize >= 4 and not np.can_cast(given, working)


def _narrowed_away(numbers: Array | np.ndarray, dtype: np.dtype) -> Array | None:
    """Timestamps near 1e9 lose their last digits in float32, and those hold the variance."""
    if numbers.size == 0 or not is_narrowed(numbers.dtype, dtype):
        return None
    if isinstance(numbers, Array):  # int32 or int64: split so that each part converts exactly
        coarse = numbers & ~xp.array(0xFFF, numbers.dtype)
        return coarse.astype(dtype) - numbers.astype(dtype) + (numbers - coarse).astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return (numbers - numbers.astype(dtype)).astype(dtype)


def as_weights(weights: Any, operator: Operator) -> Array | None:
    if weights is None:
        return None
    weights, shape = as_array(weights), (*operator.batch_shape, operator.shape[0])
    if xp.iscomplexobj(weights) or weights.shape not in (shape, shape[-1:]):
        raise ValueError(
            f"weights must be real, one per row, of shape {shape}; "
            f"got {weights.dtype}{list(weights.shape)}"
        )
    weights = weights.astype(xp.finfo(operator.dtype).dtype)
    return weights if weights.shape == shape else xp.broadcast_to(weights, shape)


def samples(x: Any, weights: Any) -> tuple[Data, Array | None]:
    data = as_data(x)
    return data, as_weights(weights, data.operator)


def weight_fault(weights: Array) -> Array:
    return fault(~xp.all((weights >= 0) & xp.isfinite(weights)), Status.BAD_WEIGHTS)


def split_sum(large: Array, small: Array) -> tuple[Array, Array]:
    """large + small, and the rounding error of that sum (Knuth's two-sum)."""
    total = large + small
    fixed, large, small = barrier(constant((total, large, small)))
    taken = fixed - large
    return total, (large - (fixed - taken)) + (small - taken)


def shifted(data: Data, origin: Array, origin_low: Array, live: Array | None) -> Centred:
    """The `live` rows, or all, less a (1, d) origin, with no digits lost to the origin's size."""
    (operator, low), weighted = data, live is not None
    live = xp.ones((operator.shape[0], 1), bool) if live is None else live
    row, one = live.astype(operator.dtype), xp.ones_like(origin)
    if isinstance(operator, Dense):
        if low is None:
            return CentredDense(
                operator.matrix, origin, origin_low, row, one, weighted, spread=operator.spread
            )
        difference = (operator.matrix - origin) + (low - origin_low)
        zero = xp.zeros_like(origin)
        return CentredDense(difference, zero, zero, row, one, weighted, spread=operator.spread)
    if not isinstance(operator, Sparse):
        return CentredImplicitly(operator, None, origin + origin_low, row, one)

    # A column that has a large mean and a small variance is stored in full, so there the origin
    # can come off the entries themselves.
    sparse, stored = operator.without_duplicates()
    counted = stored & sparse.at_rows(live[:, 0])
    full = sparse.count_by_column(counted.astype(xp.int32)) == xp.sum(live, dtype=xp.int32)
    high, fine = (sparse.at_columns(xp.where(full, part[0], 0)) for part in (origin, origin_low))
    entries = (sparse.data - high) + (-fine if low is None else low - fine)
    sparse = dataclasses.replace(sparse, data=xp.where(counted, entries, 0))
    return CentredImplicitly(sparse, stored, xp.where(full, 0, origin + origin_low), row, one)


class Summary(NamedTuple):
    """Weighted statistics of each column; the arrays among them are (1, d)."""

    deviations: Centred  # rows times √(weight / total), columns over `unit`
    mean: Array
    mean_low: Array  # the rounding error of `mean`
    unit: Array  # a power of two near each column's spread (or 0), to keep squares in range
    variance: Array  # divided by n, in units of `unit`²
    resolution: Array  # the rounding error of one entry
    weight: Array  # Σ w
    concentration: Array  # of the weights, as `concentrated` gives it
    faint: Array | None  # (n, 1): rows whose weight is far below the largest
    status: Array


def length(unit: Array) -> Array:
    """What each column was divided by. A constant column has `unit` 0, and is left as it is."""
    return xp.where(unit == 0, 1, unit)


def concentrated(share: Array, spare: Array) -> Array:
    """c = Σ w² / (Σ w)², which is 1 / n for equal weights, in a form that keeps 1 − c too.

    Given both, it is c up to a half, and c − 1 beyond, where one row has nearly all the weight.
    """
    return xp.where(share <= 0.5, share, -spare)


def share_and_spare(concentration: Array) -> tuple[Array, Array]:
    """The inverse of `concentrated`."""
    is_plain = concentration > 0
    return (
        xp.where(is_plain, concentration, 1 + concentration),
        xp.where(is_plain, 1 - concentration, -concentration),
    )


def concentration_of(shares: Array) -> Array:
    """For weights that add up to 1 along the first axis. 1 − c is Σ p (1 − p)."""
    is_dominant = shares > 0.5
    others = xp.where(is_dominant, xp.sum(xp.where(is_dominant, 0, shares), axis=0), 1 - shares)
    return concentrated(xp.sum(shares**2, axis=0), xp.sum(shares * others, axis=0))


def bessel(concentration: Array) -> Array:
    """n / (n − 1) for weighted rows; 0 where at most one row has weight."""
    spare = share_and_spare(concentration)[1]
    unit = power_of_two(spare)  # or the derivative would square a tiny number
    return reciprocal(spare / unit, spare > xp.finfo(spare.dtype).tiny) / unit


def summarize(data: Data, weights: Array | None, center: bool) -> Summary:
    """Statistics of one batch member. Rows of zero weight may hold anything."""
    (count, width), dtype = data.operator.shape, data.operator.dtype
    given = xp.ones(count, xp.finfo(dtype).dtype) if weights is None else weights
    given = xp.where(given == 0, 0, given)  # a dropped row gives its weight no gradient
    weight_unit = power_of_two(xp.max(given))
    w = given[:, None] / weight_unit
    per_weight = reciprocal(xp.sum(w))

    concentration = xp.full_like(per_weight, 1 / count)
    if weights is not None:
        concentration = concentration_of(w[:, 0] * per_weight)

    def averages(centred: Centred, *terms: tuple[Array, Elementwise]) -> list[Array]:
        sums = centred.column_sums(*zip(*terms, strict=True))
        return [
            x * reciprocal(xp.sum(w)).astype(x.dtype) for x, (w, _) in zip(sums, terms, strict=True)
        ]

    # Deviations from one of the entries are exact, and exactly zero in a constant column.
    zero = xp.zeros((1, width), dtype)
    origin, origin_low = _origin(data, weights) if center else (zero, zero)
    centred = shifted(data, origin, origin_low, None if weights is None else w > 0)
    # With the roots of the weights, a mean distance is near a standard deviation.
    roots = xp.where(w > 0, xp.maximum(xp.sqrt(constant(w)), _LEAST_ROOT), 0)
    offset, spread = averages(centred, (w, lambda z: z), (roots, lambda z: xp.abs(constant(z))))
    offset = offset if center else zero
    unit = power_of_two(
        spread * xp.sqrt(xp.maximum(bessel(concentration), 1)) if center else spread
    )
    centred = dataclasses.replace(
        centred, offset=centred.offset + offset, column=(1 / unit).astype(dtype)
    )
    if isinstance(centred, CentredDense):
        centred = dataclasses.replace(centred, centred=center)
    (variance,) = averages(centred, (w, squared))
    mean, mean_low = split_sum(origin, origin_low + offset)
    row = root(w * per_weight)
    if isinstance(centred, CentredImplicitly):  # a row that is the mean would leave only rounding
        row = xp.where(bessel(concentration) * epsilon(dtype) > 1, xp.where(w < 1, row, 0), row)
    return Summary(
        deviations=dataclasses.replace(centred, row=row.astype(dtype)),
        mean=mean,
        mean_low=mean_low,
        unit=xp.where(spread > 0, unit, 0),
        variance=xp.maximum(variance, 0),
        resolution=xp.abs(constant(mean)) * epsilon(dtype) ** (1 + (data.low is not None)),
        weight=xp.sum(given),
        concentration=concentration,
        faint=None if weights is None else w < _FAINT,
        status=first_fault(
            weight_fault(given),
            fault(~everywhere(xp.isfinite(spread) & xp.isfinite(variance)), Status.NOT_FINITE),
        ),
    )


def _origin(data: Data, weights: Array | None) -> tuple[Array, Array]:
    """An entry of each column, and its low part; zeros if no row has weight.

    It is the smallest of three, since subtracting an outlier would round all the others away. But
    a row with most of the weight lies nearest to the mean, whatever its size.
    """
    operator, low = constant(data)
    count, width = operator.shape
    zero = xp.zeros((1, width), operator.dtype)
    if not isinstance(operator, Dense | Sparse):
        return zero, zero
    rows: Any = 0, count // 2, count - 1
    if weights is not None:
        live = weights > 0
        heaviest, is_dominant = xp.argmax(weights), xp.max(weights) > 0.9 * xp.sum(weights)
        rows = xp.argmax(live), heaviest, count - 1 - xp.argmax(live[::-1])
        rows = [xp.where(is_dominant, heaviest, row) for row in rows]

    def pick(entries: Array, row: Array | int) -> Array:
        if isinstance(operator, Sparse):
            return operator.count_by_column(xp.where(operator.rows == row, entries, 0))[None]
        if isinstance(row, int):
            return entries[row : row + 1]
        # A masked sum, since an index would gather a sharded matrix.
        return xp.where(xp.arange(count)[:, None] == row, entries, 0).sum(0, keepdims=True)

    high = operator.matrix if isinstance(operator, Dense) else operator.data
    found = [(pick(high, row), zero if low is None else pick(low, row)) for row in rows]
    least = functools.reduce(lambda a, b: select(xp.abs(b[0]) < xp.abs(a[0]), b, a), found)
    return least if weights is None else select(xp.any(live), least, (zero, zero))
