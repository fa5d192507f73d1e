"""A table with holes, centred and scaled by the cells that are there."""

from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import (
    constant,
    xp,
)
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.products import squared
from jaxdecomp._linalg.scaling import power_of_two, reciprocal
from jaxdecomp._pca.axes import Recipe, Scaling, choose_scaling
from jaxdecomp._pca.data import Data, bessel, concentration_of, weight_fault
from jaxdecomp._status import Status, fault, first_fault

# The noise is at least this power of eps times the usual entries of the median column.
_LEAST_NOISE = 0.65
# Medians are those of about this many rows.
_SAMPLED = 512
# No column's spread counts as more than this many times its median deviation.
_HEAVIEST_TAIL = 16


class Table(NamedTuple):
    rows: Array  # centred and scaled, with NaN for holes
    weights: Array  # (n, 1); they add up to 1


class Columns(NamedTuple):
    origin: Array  # each column's median, which is zero in the table
    scaling: Scaling
    spread: Array  # of each column of the table, less any outliers
    usual: Array  # the noise that rounding its usual entries could pass for
    concentration: Array
    status: Array


def centred_table(
    data: Data, given: Array | None, recipe: Recipe, eps: float
) -> tuple[Table, Columns]:
    """`eps` is that of the input."""
    x, real = data.operator.entries(), xp.finfo(data.operator.dtype).dtype
    given = xp.ones(len(x), real) if given is None else given
    seen = ~xp.isnan(x) & (given != 0)[:, None]
    # An empty row says nothing, and so does not count.
    weights = xp.where(xp.any(seen, axis=1), given / power_of_two(xp.max(given)), 0)[:, None]
    weights *= reciprocal(xp.sum(weights))
    shares = xp.where(seen, weights, 0)
    present = xp.sum(shares, axis=0)
    shares *= reciprocal(present)

    # Deviations from one of the entries are exact, however large the mean or an outlier.
    every = -(-len(x) // _SAMPLED)
    origin = _medians(constant(xp.where(seen, x, xp.nan)), every) * recipe.center
    x = xp.where(seen, x, origin) - origin
    x = x if data.low is None else x + xp.where(seen, data.low, 0)
    largest = constant(xp.max(xp.abs(x), axis=0))
    x /= (unit := power_of_two(largest))
    # A mean of fourth roots, which outliers hardly move.
    typical = xp.sum(shares * xp.abs(constant(x)) ** 0.25, axis=0) ** 4
    variance = xp.sum(shares * squared(x - xp.sum(shares * x, axis=0) * recipe.center), axis=0)
    scaling = choose_scaling(
        xp.where(largest > 0, unit, 0),
        variance * bessel(concentration_of(shares)),
        xp.abs(origin) * eps ** (1 + (data.low is not None)),
        recipe.standardize,
    )
    status = first_fault(
        weight_fault(given),
        fault(~xp.all(xp.isfinite(variance)), Status.NOT_FINITE),
        fault(xp.any(present == 0) & xp.any(present > 0), Status.EMPTY_COLUMN),
    )
    table = Table(xp.where(seen, x * scaling.factor, xp.nan), weights)
    spread = constant(xp.sqrt(variance) * scaling.factor)
    most = _HEAVIEST_TAIL * _medians(xp.abs(constant(table.rows)), every)
    spread = xp.where(most > 0, xp.minimum(spread, most), spread)
    usual = eps**_LEAST_NOISE * xp.minimum(constant(typical * scaling.factor), spread)
    return table, Columns(origin, scaling, spread, usual, concentration_of(weights[:, 0]), status)


def _medians(rows: Array, every: int) -> Array:
    """Of the first cell in each run of `every` rows; zero for a column with none."""
    runs = xp.pad(rows, ((0, -len(rows) % every), (0, 0)), constant_values=xp.nan)
    runs = runs.reshape(-1, every, rows.shape[1])
    sample = xp.take_along_axis(runs, xp.argmin(xp.isnan(runs), axis=1, keepdims=True), 1)[:, 0]
    counts = xp.sum(~xp.isnan(sample), axis=0, keepdims=True)
    return finite(xp.take_along_axis(xp.sort(sample, axis=0), counts // 2, 0)[0])  # NaN sorts last
