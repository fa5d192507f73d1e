"""Mergeable means and covariances, for PCA of data that does not fit in memory."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import brief, refuse_bad_input
from jaxdecomp._jax.dispatch import dispatched, on_numpy
from jaxdecomp._jax.double import with_bits
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.transforms import beside, over_batch
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._operators.convert import as_numbers, working_dtype
from jaxdecomp._pca.covariance import MAX_COLUMNS, covariance_of, is_tall_table
from jaxdecomp._pca.data import (
    Data,
    bessel,
    concentrated,
    is_array_like,
    is_narrowed,
    length,
    samples,
    share_and_spare,
    split_sum,
    summarize,
)
from jaxdecomp._pca.names import Names, column_order, names_of


@pytree
class Moments:
    """The mean and covariance of rows seen so far, in O(d²) memory. `pca` takes it as data.

    Attributes:
        weight: the total weight, which without `weights` is the number of rows.
        mean: `(..., d)`.
        covariance: `(..., d, d)`, divided by n − 1.
        feature_names: the column names of a data frame, or `None`. `merge` goes by them.

    >>> m = jd.moments(jnp.array([[1.0], [2.0]])).merge(jd.moments(jnp.array([[6.0]])))
    >>> float(m.weight), m.mean.round().tolist(), m.covariance.round().tolist()
    (3.0, [3.0], [[7.0]])
    """

    weight: Array
    mean: Array
    _mean_low: Array  # the rounding error of `mean`, which keeps a merge exact at any offset
    _concentration: Array  # Σ w² / (Σ w)², or above a half, that less 1
    _unit: Array  # each column's length scale: a power of two, or 0 for a constant column
    _spread: Array  # the covariance divided by n, in those units
    _resolution: Array  # the rounding error of one entry in each column
    feature_names: Names = static(default=None)

    @property
    def covariance(self) -> Array:
        return _covariance(self._spread, self._unit, self._concentration)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, exact in any order.

        >>> x = jnp.arange(12.0).reshape(6, 2)
        >>> jd.moments(x[4:]).merge(jd.moments(x[:4])).mean.round().tolist()
        [5.0, 6.0]
        """
        if not isinstance(other, Moments):
            raise TypeError("merge takes another Moments; pass data through moments(x) first")
        order = column_order(self.feature_names, other.feature_names)
        other = other if order is None else other._take(np.array(order))
        if other.mean.shape != self.mean.shape:
            raise ValueError(
                f"cannot merge moments with means of shape {self.mean.shape} and {other.mean.shape}"
            )
        merged = _merge(*(dataclasses.replace(m, feature_names=None) for m in (self, other)))
        return dataclasses.replace(merged, feature_names=self.feature_names or other.feature_names)

    def _take(self, columns: np.ndarray) -> "Moments":
        names = "mean", "_mean_low", "_unit", "_resolution"
        vectors = {name: getattr(self, name)[..., columns] for name in names}
        spread = self._spread[..., columns[:, None], columns]
        return dataclasses.replace(self, _spread=spread, **vectors)

    def __repr__(self) -> str:
        return f"Moments(weight={brief(self.weight)}, mean={brief(self.mean)})"


def moments(x: Any, *, weights: Any = None) -> Moments:
    """The `Moments` of one batch of rows, to `merge` with others and give to `pca`.

    Args:
        x: `(..., n, d)`, dense or sparse. With n = 0 the result is neutral, to start a `scan`.
        weights: `(..., n)`, on one scale across all batches. A row of weight 0 may hold anything.

    >>> x = jax.random.normal(jax.random.key(0), (300, 5))
    >>> streamed = jd.pca(jd.moments(x[:100]).merge(jd.moments(x[100:])), 2)
    >>> bool(jnp.allclose(streamed.components, jd.pca(x, 2).components, atol=1e-4))
    True
    """
    table = as_numbers(x) if is_array_like(x) else x
    is_plain = weights is None and is_array_like(x) and is_tall_table(table)
    if is_plain and table.shape[1] <= MAX_COLUMNS and (found := in_one_pass(table)) is not None:
        found = _narrowed(found, beside(table, 0, working_dtype(table.dtype)))
        return dataclasses.replace(found, feature_names=names_of(x))
    data, weights = samples(table, weights)
    operator = data.operator
    if operator.shape[0] == 0:
        padding = np.zeros((*operator.batch_shape, 1, operator.shape[1]), operator.dtype)
        found = moments(padding, weights=np.zeros(1))
    else:
        found = refuse_bad_input(*_moments(data, weights))
    return dataclasses.replace(found, feature_names=names_of(x))


def in_one_pass(table: Any) -> Moments | None:
    """For a table that `is_tall_table`, NumPy arrays in double precision, if it is safe to."""
    working = working_dtype(table.dtype)
    eps = epsilon(working) ** (1 + is_narrowed(table.dtype, working))

    def of(table: np.ndarray) -> Moments | None:
        if (found := covariance_of(table)) is None:
            return None
        mean, low = split_sum(*found[:2])  # type: ignore[arg-type]
        deviations, count = xp.sqrt(found.matrix.diagonal()), xp.float64(len(table))
        unit = xp.where(deviations > 0, power_of_two(deviations), 0)
        spread = found.matrix / length(unit) / length(unit)[:, None]
        return Moments(count, mean, low, 1 / count, unit, spread, eps * xp.abs(mean))

    return on_numpy(of, table)


def narrowed(record: Any, like: Array) -> Any:
    """Moments or a model in the dtype of `like`, with what that takes from the mean kept beside."""
    low = record.mean - record.mean.astype(like.dtype) + record._mean_low
    return with_bits(dataclasses.replace(record, _mean_low=low), 8 * like.dtype.itemsize)


_narrowed = dispatched(narrowed)


@dispatched
def _moments(data: Data, weights: Array | None) -> tuple[Moments, Array]:
    def member(data: Data, weights: Array | None) -> tuple[Moments, Array]:
        summary = summarize(data, weights, center=True)
        deviations = summary.deviations
        spread = deviations.gram(xp.ones_like(summary.weight), False)
        result = Moments(
            summary.weight,
            summary.mean[0],
            summary.mean_low[0],
            summary.concentration,
            summary.unit[0],
            spread,
            summary.resolution[0],
        )
        return result, summary.status

    return over_batch(member, data.operator.batch_shape)(data, weights)


@dispatched
def _covariance(spread: Array, unit: Array, concentration: Array) -> Array:
    unit = length(unit).astype(spread.dtype)
    correction = bessel(concentration).astype(unit.dtype)[..., None, None]
    return spread * correction * unit[..., None, :] * unit[..., None]


@dispatched
def _merge(first: Moments, second: Moments) -> Moments:
    return over_batch(_merge_member, first.weight.shape)(first, second)


def _merge_member(first: Moments, second: Moments) -> Moments:
    """With shares p and q, and δ between the means: C = p C₁ + q C₂ + p q δᴴ δ."""
    # The lighter side corrects the heavier, so that an empty side changes nothing.
    swap = second.weight > first.weight
    first, second = (
        jax.tree.map(lambda a, b: xp.where(swap, b, a), *pair)
        for pair in ((first, second), (second, first))
    )
    dtype = first.mean.dtype
    weight = first.weight + second.weight
    q = second.weight * reciprocal(weight)
    p = 1 - q
    delta = (second.mean - first.mean) + (second._mean_low - first._mean_low)
    delta = xp.where(second.weight == 0, 0, delta)
    size = xp.maximum(xp.maximum(first._unit, second._unit), xp.abs(constant(delta)))
    unit = power_of_two(size)

    def in_new_units(m: Moments) -> Array:
        factor = (length(m._unit) / unit).astype(dtype)
        return m._spread * factor * factor[:, None]

    spread, step = in_new_units(first), delta / unit.astype(dtype)
    # As a small correction to C₁, so that the rounding of p does not build up over a stream.
    change = in_new_units(second) - spread + p.astype(dtype) * step.conj()[:, None] * step
    shares, spares = share_and_spare(xp.stack([first._concentration, second._concentration]))
    return Moments(
        weight,
        *split_sum(first.mean, first._mean_low + q.astype(dtype) * delta),
        concentrated(
            p**2 * shares[0] + q**2 * shares[1], p**2 * spares[0] + q**2 * spares[1] + 2 * p * q
        ),
        xp.where(size == 0, 0, unit),
        spread + q.astype(dtype) * change,
        xp.maximum(first._resolution, second._resolution),
    )
