"""Fitting a PCA, to data or to its moments."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._derivatives.matrix_function import hermitian_function, sample
from jaxdecomp._eigh import eigenpairs
from jaxdecomp._failure import Info, enforce, rescaled
from jaxdecomp._numerics.products import adjoint, column_norms, inner, matmul, real_diagonal
from jaxdecomp._numerics.scaling import power_of_two, reciprocal, root, rounding_floor
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.survey import Status, Survey, first_fault
from jaxdecomp._options import Settings, check_choice, check_k, make_settings
from jaxdecomp._pca.data import Data, Summary, as_data, as_weights, bessel, length, summarize
from jaxdecomp._pca.moments import Moments
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._results import SVDResult
from jaxdecomp._solve import describe, may_fall_back, take_survey
from jaxdecomp._solvers.routes import Route, Task, choose_route, uses_slabs
from jaxdecomp._svd import METHODS, start_from_rows, triplets
from jaxdecomp._transforms import compiled, is_traced, over_batch

_FIRST_GUESS_AT_K = 64


class Recipe(NamedTuple):
    center: bool
    standardize: bool
    whiten: bool


def pca(
    x: Any,
    k: int | float | None = None,
    *,
    weights: Any = None,
    center: bool = True,
    standardize: bool = False,
    whiten: bool = False,
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> PCAResult:
    """Principal components of the rows of `x`.

    Args:
        x: `(..., n, d)`: anything that `numpy.asarray` takes, a sparse matrix (centred
            implicitly), an `Operator`, or `Moments`.
        k: how many components; `None` means all. Outside transformations, a float between 0
            and 1 is the share of the variance to keep.
        weights: `(..., n)`, relative, as `numpy.cov`'s `aweights`. A row of weight 0 is dropped,
            whatever it holds.
        center: subtract each column's mean.
        standardize: divide each column by its standard deviation.
        whiten: give the scores unit variance, and zero in directions with no variance.
        method: as in `svd`. So are `tol`, `max_iter`, `key` and `strict`.
        init: an earlier result, or its `components`, to start from and to align signs with.

    Returns:
        A `PCAResult`, with `components` of shape `(..., k, d)`.

    >>> x = jax.random.normal(jax.random.key(0), (200, 3)) * jnp.array([10.0, 1.0, 0.1])
    >>> model = jd.pca(x, 2)
    >>> model.transform(x).shape, jd.pca(x, 0.9).components.shape
    ((200, 2), (1, 3))
    """
    check_choice("method", method, METHODS)
    recipe = Recipe(bool(center), bool(standardize), bool(whiten))
    rows = init.components if isinstance(init, PCAResult) else init
    fit: Callable[..., PCAResult]
    if isinstance(x, Moments):
        if weights is not None:
            raise ValueError("moments have no rows to weight; pass weights to moments(x) instead")
        source: Any = x
        operator: Operator = Dense(x._spread)
        method, fit = ("lanczos" if method == "randomized" else method), _fit_moments
    else:
        data = as_data(x)
        operator, fit = data.operator, _fit_data
        source = (data, as_weights(weights, operator))
        check_rows(operator)
    settings = make_settings(operator.dtype, tol, max_iter, key)

    def fit_with(count: int | None, method: str = method) -> PCAResult:
        count = check_k(count, operator.shape)
        details = {"warm": init is not None, "left_wanted": False}
        task = describe(operator, count, isinstance(x, Moments), **details)
        route = choose_route(task, method)
        result = fit(source, rows, settings, task=task, route=route, recipe=recipe)
        has_fallback = may_fall_back(task, route, method, max_iter)
        return enforce(result, strict, (lambda: fit_with(count, "dense")) if has_fallback else None)

    if isinstance(k, numbers.Real) and not isinstance(k, numbers.Integral):
        return _fit_share(fit_with, float(k), min(operator.shape))
    return fit_with(k)  # type: ignore[arg-type]


def check_rows(operator: Operator) -> None:
    if operator.shape[0] < 2:
        raise ValueError(
            f"a variance divides by n − 1, so it takes at least two rows (samples), "
            f"but the shape is {operator.shape}"
        )


def _fit_share(fit_with: Callable[[int], PCAResult], share: float, most: int) -> PCAResult:
    """The fewest components that explain more than `share` of the variance, in every member."""
    if not 0 < share < 1:
        raise ValueError(f"a float k is a share of the variance, between 0 and 1; got {share}")
    count = min(_FIRST_GUESS_AT_K, most)
    while True:
        ratios = fit_with(count).explained_variance_ratio
        if is_traced(ratios):
            raise TypeError(
                "a float k makes the result's shape depend on the data, which jit, vmap and grad "
                "do not allow; find the number of components outside them, and pass that integer"
            )
        explained = np.cumsum(np.asarray(ratios, np.float64), axis=-1)
        short = (explained <= share) & (explained > 0)
        needed = int(short.sum(axis=-1).max(initial=0)) + 1
        if needed <= count or count == most:
            return fit_with(min(needed, most))
        count = min(4 * count, most)


class Scaling(NamedTuple):
    """From columns in their own units to the matrix that is decomposed, with entries near 1."""

    factor: Array  # per column
    scale: Array  # per column: what `standardize` divides by
    size: Array  # the decomposed matrix times this is in the units of the result
    total: Array  # its total variance


def choose_scaling(unit: Array, variance: Array, standardize: bool) -> Scaling:
    """`variance` is each column's, in units of `unit`²."""
    if standardize:
        deviation = root(variance)
        factor, size = reciprocal(deviation), jnp.ones((), unit.dtype)
        scale = jnp.where(deviation > 0, deviation * unit, 1)
    else:
        size = power_of_two(jnp.max(unit))
        factor, scale = length(unit) / size, jnp.ones_like(unit)
    return Scaling(factor, scale, size, jnp.sum(variance * factor * factor))


def decompose(
    summary: Summary,
    standardize: bool,
    start: Array | None,
    settings: Settings,
    task: Task,
    route: Route,
) -> tuple[SVDResult, Scaling]:
    """The SVD of the scaled deviations, whose singular values are standard deviations."""
    correction, deviations = bessel(summary.concentration), summary.deviations
    scaling = choose_scaling(summary.unit[0], summary.variance[0] * correction, standardize)
    operator = dataclasses.replace(
        deviations,
        row=deviations.row * root(correction).astype(deviations.dtype),
        column=deviations.column * scaling.factor.astype(deviations.dtype),
    )
    if isinstance(operator, Dense):  # the summary has seen every entry already
        one = jnp.ones_like(scaling.size)
        tall = Scaled(lax.stop_gradient(operator), one, flipped=task.shape[0] < task.shape[1])
        survey = Survey(tall, one, 0 * one, summary.status, 0)
    else:
        survey = take_survey(operator, task, route, settings)
        faults = [
            (status != Status.CONVERGED, status) for status in (summary.status, survey.status)
        ]
        survey = survey._replace(status=first_fault(*faults))
    return triplets(operator, survey, start, settings, task, route, summary.faint), scaling


def data_noise(resolution: Array, scaling: Scaling, vectors: Array) -> Array:
    """The deviation along each vector that rounding the data itself could cause."""
    per_column = lax.stop_gradient(resolution / scaling.scale / scaling.size)
    return column_norms(jnp.abs(lax.stop_gradient(vectors)) * per_column[:, None])


@compiled
def _fit_data(
    source: tuple[Data, Array | None],
    rows: Any,
    settings: Settings,
    *,
    task: Task,
    route: Route,
    recipe: Recipe,
) -> PCAResult:
    def member(data: Data, weights: Array | None, start: Array | None) -> PCAResult:
        summary = summarize(data, weights, recipe.center, uses_slabs(task))
        found, scaling = decompose(summary, recipe.standardize, start, settings, task, route)
        noise = data_noise(summary.resolution[0], scaling, found._right)
        floor = (
            2 * rounding_floor(found.S[0]) + noise * max(1, task.shape[1] / task.shape[0]) ** 0.5
        )
        axes = _Axes(
            adjoint(found.Vh), found.S, found._right, inner(found._core, found._core), floor
        )
        mean = (summary.mean[0], summary.mean_low[0])
        return _result(axes, scaling, mean, summary.concentration, found.info, recipe)

    operator = source[0].operator
    return over_batch(member, operator.batch_shape)(
        *source, start_from_rows(operator, rows, task.k)
    )


@compiled
def _fit_moments(
    source: Moments, rows: Any, settings: Settings, *, task: Task, route: Route, recipe: Recipe
) -> PCAResult:
    def member(m: Moments, start: Array | None) -> PCAResult:
        dtype, unit, spread, mean = m.mean.dtype, m._unit, m._spread, (m.mean, m._mean_low)
        if not recipe.center:
            unit = power_of_two(jnp.maximum(m._unit, jnp.abs(m.mean)))
            old, moved = (length(m._unit) / unit).astype(dtype), m.mean / unit.astype(dtype)
            spread = spread * old * old[:, None] + moved.conj()[:, None] * moved
            unit = jnp.where(jnp.diagonal(spread) == 0, 0, unit)
            mean = (jnp.zeros_like(m.mean),) * 2
        spread = spread * bessel(m._concentration).astype(dtype)
        scaling = choose_scaling(unit, real_diagonal(spread), recipe.standardize)
        factor = scaling.factor.astype(dtype)
        found = eigenpairs(Dense(spread * factor * factor[:, None]), start, settings, task, route)
        deviations = root(found.eigenvalues)
        floor = jnp.sqrt(lax.stop_gradient(rounding_floor(jnp.abs(found.eigenvalues[0]))))
        floor += data_noise(m._resolution, scaling, found._basis)
        axes = _Axes(found.eigenvectors, deviations, found._basis, found._core, floor)
        info = rescaled(found.info, reciprocal(lax.stop_gradient(jnp.maximum(deviations, floor))))
        return _result(axes, scaling, mean, m._concentration, info, recipe)

    start = start_from_rows(Dense(source._spread), rows, task.k)
    return over_batch(member, source.weight.shape)(source, start)


class _Axes(NamedTuple):
    vectors: Array  # (d, k)
    deviations: Array
    basis: Array
    core: Array  # the covariance in that basis
    floor: Array  # deviations below this are rounding error


def _result(
    axes: _Axes,
    scaling: Scaling,
    mean: tuple[Array, Array],
    concentration: Array,
    info: Info,
    recipe: Recipe,
) -> PCAResult:
    encoder = decoder = axes.vectors
    if recipe.whiten:
        # V Λ^p is Q T^p Qᴴ V. Through the core, its derivative keeps the coupling at ties.
        turn, null = inner(axes.basis, axes.vectors), lax.stop_gradient(axes.floor) ** 2

        def power(exponent: float) -> Array:
            samples = sample(
                lambda t: jnp.where(t > null, jnp.where(t > null, t, 1) ** exponent, 0), axes.core
            )
            scaled = matmul(axes.basis, matmul(hermitian_function(samples, axes.core), turn))
            return jnp.where(samples.height != 0, scaled, 0)

        size = scaling.size.astype(encoder.dtype)
        encoder, decoder = power(-0.5) / size, power(0.5) * size
    deviations = axes.deviations * scaling.size
    sqrt_degrees = root(reciprocal(concentration) - 1)  # √(n − 1), for the effective n
    return PCAResult(
        components=adjoint(axes.vectors),
        explained_variance=deviations**2,
        explained_variance_ratio=axes.deviations**2 * reciprocal(scaling.total),
        singular_values=deviations * sqrt_degrees,
        mean=mean[0],
        scale=scaling.scale,
        info=rescaled(info, scaling.size * lax.stop_gradient(sqrt_degrees)),
        _mean_low=mean[1],
        _encoder=encoder,
        _decoder=adjoint(decoder),
        _basis=axes.basis,
    )
