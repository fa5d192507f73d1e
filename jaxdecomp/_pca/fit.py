"""Fitting a PCA, to data or to its moments."""

import dataclasses
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_k,
    check_method,
    is_warm,
    make_settings,
    start_from_rows,
)
from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import ConvergenceError, enforce, rescaled
from jaxdecomp._jax.dispatch import dispatched, on_numpy
from jaxdecomp._jax.double import has_more_digits, with_bits
from jaxdecomp._jax.transforms import beside, is_traced, over_batch
from jaxdecomp._linalg.products import column_norms, inner, real_diagonal
from jaxdecomp._linalg.scaling import power_of_two, reciprocal, root
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.centred import Centred
from jaxdecomp._operators.convert import working_dtype
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.validation import Validation
from jaxdecomp._pca.axes import Axes, Recipe, Scaling, choose_scaling, pca_result, variance_outside
from jaxdecomp._pca.covariance import MAX_COLUMNS, SUM_ERROR, is_tall_table
from jaxdecomp._pca.data import Data, Summary, bessel, is_array_like, length, samples, summarize
from jaxdecomp._pca.holes import holes_as_nan, refuse_holes
from jaxdecomp._pca.missing import fit_with_holes
from jaxdecomp._pca.moments import Moments, in_one_pass, narrowed
from jaxdecomp._pca.names import Names, column_order, names_of
from jaxdecomp._pca.result import PCAResult, first_components
from jaxdecomp._pipeline import decompose, reads_entries
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rank import estimated_rank, fewest, host_maximum, least_rank
from jaxdecomp._rounding import NULL_IN_DATA, default_tol
from jaxdecomp._solvers.plan import Plan, choose
from jaxdecomp._status import first_fault
from jaxdecomp._subspace.subspace import Subspace

_SLOW_FIT = (
    "the fit to the cells that are there did not converge. Lower k if rows have few cells, or pass "
    "standardize=True if columns differ in units; or raise max_iter, loosen tol, or pass "
    "strict=False to take the best effort, which this error holds as .result"
)


def pca(
    x: Any,
    k: int | float | None = None,
    *,
    weights: Any = None,
    center: bool = True,
    standardize: bool = False,
    whiten: bool = False,
    missing: Literal["error", "fit"] = "error",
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
        missing: with `"fit"`, find the probabilistic PCA that makes the cells that are there most
            likely. NaN, `None`, `pd.NA`, `NaT` and masked cells are missing.
        method: as in `svd`. So are `tol`, `max_iter`, `key` and `strict`.
        init: an earlier result, or its `components`, to start from and to align signs with.

    Returns:
        A `PCAResult`, with `components` of shape `(..., k, d)`.

    >>> x = jax.random.normal(jax.random.key(0), (200, 3)) * jnp.array([10.0, 1.0, 0.1])
    >>> model = jd.pca(x, 2)
    >>> model.transform(x).shape, jd.pca(x, 0.9).components.shape
    ((200, 2), (1, 3))
    """
    check_method(method)
    check_choice("missing", missing, ("error", "fit"))
    recipe = Recipe(bool(center), bool(standardize), bool(whiten), missing == "fit")
    rows, names = _start_and_names(init, x.feature_names if isinstance(x, Moments) else names_of(x))
    is_table = not isinstance(x, Moments) and is_array_like(x)
    is_share = isinstance(k, numbers.Real) and not isinstance(k, numbers.Integral)
    if recipe.fills and not is_table:
        raise ValueError('missing="fit" takes a dense table, with NaN for its holes')
    if recipe.fills and is_share:
        raise ValueError('missing="fit" takes an integer k, since each k is a fit of its own')
    x = holes_as_nan(x) if is_table else x
    options = {"method": method, "warm": is_warm(init, max_iter, strict)}
    settings_for = partial(make_settings, tol=tol, max_iter=max_iter, key=key)
    request = _Request(k, is_share, rows, names, recipe, options, settings_for, strict)
    is_plain = weights is None and method == "auto" and not (options["warm"] or recipe.fills)
    model = _from_covariance(x, request) if is_table and is_plain and recipe.center else None
    model = _from_source(x, weights, request) if model is None else model
    return dataclasses.replace(model, feature_names=names)


class _Request(NamedTuple):
    k: Any
    is_share: bool
    rows: Any  # of `init`
    names: Names
    recipe: Recipe
    options: dict[str, Any]  # of `choose`
    settings_for: Callable[..., Settings]
    strict: bool | Array

    def most(self, operator: Operator) -> int:
        return check_k(None if self.is_share else self.k, operator.shape)

    def plan(self, operator: Operator, is_moments: bool, count: int) -> Plan:
        kind = Hermitian if is_moments else Singular
        return choose(kind, operator, Target(count), centred=not is_moments, **self.options)


def _from_covariance(x: Any, request: _Request) -> PCAResult | None:
    """The host's fast path where it would form a covariance anyway, unless that falls short."""
    if not is_tall_table(x) or is_traced((request.rows, request.settings_for.keywords)):
        return None
    table, real = Dense(x), working_dtype(x.dtype)
    most, settings = request.most(table), request.settings_for(table, dtype=real)
    plan = request.plan(table, False, 1 if request.is_share else most)
    is_formed = (plan.formed or plan.first == "gram") and x.shape[1] <= MAX_COLUMNS
    if not (is_formed or plan.first == "dense") or (moments := in_one_pass(x)) is None:
        return None
    plan_for = partial(request.plan, Dense(moments._spread), True)

    def fit(count: int) -> PCAResult:
        options = {"target": Target(count), "plan": plan_for(count), "recipe": request.recipe}
        return _fit_in_double(moments, request.rows, settings, **options)

    model = _fit_share(x, request.k, most, plan_for, fit, None) if request.is_share else fit(most)
    return model if on_numpy(_is_resolved, moments, model, settings.tol) else None


@dispatched
def _fit_in_double(source: Moments, rows: Any, settings: Settings, **options: Any) -> PCAResult:
    model = _fit_moments(source, rows, with_bits(settings, 64), **options)
    return narrowed(model, settings.tol)


def _is_resolved(moments: Moments, model: PCAResult, tol: Array) -> Array:
    """Whether the covariance's rounding is below `tol` for each variance, and for what is left."""
    (k, d), ratios = model.components.shape, model.explained_variance_ratio
    shares = moments._spread.diagonal() * (length(moments._unit) / model.scale) ** 2
    sizes: Any = 1.0
    if has_more_digits(tol):  # an entry errs in proportion to the deviations of its two columns
        sizes = (xp.abs(model.components) @ xp.sqrt(shares / shares.sum())) ** 2
    least = SUM_ERROR / xp.minimum(tol, default_tol(tol.dtype))
    rest = model.noise_variance * (d - k) / shares.sum()
    return model.info.converged & (ratios >= least * sizes).all() & ((rest >= least) | (k == d))


def _from_source(x: Any, weights: Any, request: _Request) -> PCAResult:
    (source, operator), recipe, strict = _source(x, weights), request.recipe, request.strict
    most, settings = request.most(operator), request.settings_for(operator)
    is_moments = isinstance(x, Moments)
    is_table, plan_for = (
        not is_moments and is_array_like(x),
        partial(request.plan, operator, is_moments),
    )
    has_holes = recipe.fills and (is_traced(x) or bool(np.isnan(jax.device_get(x)).any()))

    def fit(count: int) -> PCAResult:
        arguments = source, request.rows, settings
        options: dict[str, Any] = {"target": Target(count), "recipe": recipe}
        try:
            if has_holes:
                return _enforced_with_holes(fit_with_holes(*arguments, **options), strict)
            program = _fit_moments if is_moments else _fit_data
            return enforce(program(*arguments, plan=plan_for(count), **options), strict)
        except ValueError:
            if is_table and not is_traced(source):
                refuse_holes(operator.entries(), source[1], request.names, recipe.fills)
            raise

    if not request.is_share:
        return fit(most)
    estimate = partial(_estimated_count, source, settings, recipe=recipe) if is_table else None
    return _fit_share(source, request.k, most, plan_for, fit, estimate)


def _start_and_names(init: Any, names: Names) -> tuple[Any, Names]:
    if not isinstance(init, PCAResult):
        return init, names
    order = column_order(names, init.feature_names)
    rows = init.components if order is None else init.components[..., np.array(order)]
    return rows, names or init.feature_names


def _source(x: Any, weights: Any) -> tuple[Any, Operator]:
    """What is fitted, and the matrix whose shape decides how."""
    if not isinstance(x, Moments):
        source = samples(x, weights)
        check_rows(source[0].operator.shape)
        return source, source[0].operator
    if weights is not None:
        raise ValueError("moments have no rows to weight; pass weights to moments(x) instead")
    return dataclasses.replace(x, feature_names=None), Dense(x._spread)


def _enforced_with_holes(model: PCAResult, strict: bool | Array) -> PCAResult:
    try:
        return enforce(model, strict)
    except ConvergenceError as error:
        raise ConvergenceError(_SLOW_FIT, error.result) from None


def check_rows(shape: tuple[int, ...]) -> None:
    if shape[0] < 2:
        raise ValueError(
            "a variance divides by n − 1, so it takes at least two rows (samples), "
            f"but the shape is {shape}"
        )


def _fit_share(
    source: Any,
    share: float,
    most: int,
    plan_for: Callable[[int], Plan],
    fit: Callable[[int], PCAResult],
    estimate: Callable[[Array], Array] | None,
) -> PCAResult:
    """The fewest components that explain more than `share` of the variance, in every member."""
    if not 0 < share < 1:
        raise ValueError(f"a float k is a share of the variance, between 0 and 1; got {share}")
    if is_traced(source):
        raise TypeError(
            "a float k makes the result's shape depend on the data, which jit, vmap and grad "
            "do not allow; find the number of components outside them, and pass that integer"
        )

    def with_count(count: int) -> tuple[PCAResult, int]:
        model = fit(count)
        wanted = beside(model, share, model.scale.dtype)
        return model, host_maximum(_count_above(model.explained_variance_ratio, wanted, most=most))

    error = beside(source, (1 - share) ** 0.5, np.float32)
    return first_components(
        *fewest(most, plan_for, with_count, estimate and partial(estimate, error))
    )


@dispatched
def _count_above(ratios: Array, share: Array, *, most: int) -> Array:
    return least_rank(ratios, share, most)


@dispatched
def _estimated_count(source: Any, settings: Settings, error: Array, *, recipe: Recipe) -> Array:
    def member(data: Data, weights: Array | None) -> Array:
        summary = summarize(data, weights, recipe.center)
        problem, _ = pose_deviations(summary, recipe.standardize, None, settings, Target(1), False)
        return estimated_rank(problem, error)

    return over_batch(member, source[0].operator.batch_shape)(*source)


def scaled_deviations(summary: Summary, standardize: bool) -> tuple[Centred, Scaling]:
    """The matrix whose singular values are standard deviations."""
    correction, deviations = bessel(summary.concentration), summary.deviations
    scaling = choose_scaling(
        summary.unit[0], summary.variance[0] * correction, summary.resolution[0], standardize
    )
    row = deviations.row * root(correction).astype(deviations.dtype)
    column = deviations.column * scaling.factor.astype(deviations.dtype)
    return dataclasses.replace(deviations, row=row, column=column), scaling


def pose_deviations(
    summary: Summary,
    standardize: bool,
    start: Array | None,
    settings: Settings,
    target: Target,
    by_entries: bool,
) -> tuple[Singular, Scaling]:
    operator, scaling = scaled_deviations(summary, standardize)
    one = xp.ones_like(scaling.size)
    # Of an array, the summary has seen every entry already.
    seen = Validation.of(one, summary.status) if operator.storage == "array" else None
    problem = Singular.pose(operator, target, settings, start, by_entries, seen)
    validation = problem.validation._replace(
        status=first_fault(summary.status, problem.validation.status)
    )
    return dataclasses.replace(problem, validation=validation, faint=summary.faint), scaling


def data_noise(resolution: Array, scaling: Scaling, vectors: Array) -> Array:
    """The deviation along each vector that rounding the data itself could cause."""
    per_column = constant(resolution / scaling.scale / scaling.size)
    return column_norms(xp.abs(constant(vectors)) * per_column[:, None])


def null_deviations(summary: Summary, scaling: Scaling, subspace: Subspace) -> Array:
    """For each axis, the deviation below which it is rounding error."""
    rows, columns = summary.deviations.shape
    noise = data_noise(summary.resolution[0], scaling, subspace.bases[0])
    return NULL_IN_DATA * subspace.unscaled()[2] + noise * max(1, columns / rows) ** 0.5


@dispatched
def _fit_data(
    source: tuple[Data, Array | None],
    rows: Any,
    settings: Settings,
    *,
    target: Target,
    plan: Plan,
    recipe: Recipe,
) -> PCAResult:
    def member(data: Data, weights: Array | None, start: Array | None) -> PCAResult:
        summary = summarize(data, weights, recipe.center)
        by_entries = reads_entries(summary.deviations, plan)
        problem, scaling = pose_deviations(
            summary, recipe.standardize, start, settings, target, by_entries
        )
        subspace, info = decompose(problem, plan)
        # A variance moves twice as far as its deviation.
        subspace = subspace._replace(resolution=subspace.resolution._replace(share=0.5))
        (deviations, (vectors, _)), core = subspace.pairs(start), subspace.unscaled()[0]
        floor = null_deviations(summary, scaling, subspace)
        basis, core = subspace.bases[0], inner(core, core)
        variances = summary.variance[0] * bessel(summary.concentration) * scaling.factor**2
        fixed = constant(scaled_deviations(summary, recipe.standardize)[0])
        rest = variance_outside(
            variances, basis, core, fixed.entries if fixed.storage == "array" else None
        )
        axes = Axes(vectors, deviations, basis, core, floor, rest)
        mean = (summary.mean[0], summary.mean_low[0])
        return pca_result(axes, scaling, mean, summary.concentration, info, recipe)

    operator = source[0].operator
    return over_batch(member, operator.batch_shape)(
        *source, start_from_rows(operator, rows, target.k)
    )


@dispatched
def _fit_moments(
    source: Moments,
    rows: Any,
    settings: Settings,
    *,
    target: Target,
    plan: Plan,
    recipe: Recipe,
) -> PCAResult:
    def member(m: Moments, start: Array | None) -> PCAResult:
        dtype, unit, spread, mean = m.mean.dtype, m._unit, m._spread, (m.mean, m._mean_low)
        if not recipe.center:
            unit = power_of_two(xp.maximum(m._unit, xp.abs(m.mean)))
            old, moved = (length(m._unit) / unit).astype(dtype), m.mean / unit.astype(dtype)
            spread = spread * old * old[:, None] + moved.conj()[:, None] * moved
            unit = xp.where(xp.diagonal(spread) == 0, 0, unit)
            mean = (xp.zeros_like(m.mean),) * 2
        spread = spread * bessel(m._concentration).astype(dtype)
        scaling = choose_scaling(
            unit, real_diagonal(spread), m._resolution * recipe.center, recipe.standardize
        )
        factor = scaling.factor.astype(dtype)
        covariance = Dense(spread * factor * factor[:, None])
        by_entries = reads_entries(covariance, plan, hermitian=True)
        problem = Hermitian.pose(covariance, target, settings, start, by_entries)
        subspace, info = decompose(problem, plan)
        (variances, (vectors,)), (core, _, errors) = subspace.pairs(start), subspace.unscaled()
        deviations, (basis,) = root(variances), subspace.bases
        floor = xp.sqrt(NULL_IN_DATA * errors) + data_noise(m._resolution, scaling, basis)
        rest = variance_outside(real_diagonal(covariance.matrix), basis, core)
        axes = Axes(vectors, deviations, basis, core, floor, rest)
        info = rescaled(info, reciprocal(constant(xp.maximum(deviations, floor))))
        return pca_result(axes, scaling, mean, m._concentration, info, recipe)

    start = start_from_rows(Dense(source._spread), rows, target.k)
    return over_batch(member, source.weight.shape)(source, start)
