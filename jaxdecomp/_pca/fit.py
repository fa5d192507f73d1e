"""`pca`, and its fit to the data itself."""

import dataclasses
import numbers
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_method,
    is_warm,
    make_settings,
    start_from_rows,
)
from jaxdecomp._backend import xp
from jaxdecomp._failure import ConvergenceError, enforce
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.transforms import is_traced, over_batch
from jaxdecomp._linalg.products import inner
from jaxdecomp._linalg.scaling import root
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.centred import Centred
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.validation import Validation
from jaxdecomp._pca.axes import (
    Axes,
    Recipe,
    Scaling,
    choose_scaling,
    data_noise,
    pca_result,
    variance_outside,
)
from jaxdecomp._pca.data import Data, Summary, bessel, is_array_like, samples, summarize
from jaxdecomp._pca.fit_moments import fit_moments, from_covariance
from jaxdecomp._pca.holes import holes_as_nan, refuse_holes
from jaxdecomp._pca.missing import fit_with_holes
from jaxdecomp._pca.moments import Moments
from jaxdecomp._pca.names import Names, column_order, names_of
from jaxdecomp._pca.request import Request, fit_share
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._pipeline import decompose, reads_entries
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rank import estimated_rank
from jaxdecomp._rounding import NULL_IN_DATA
from jaxdecomp._solvers.plan import Plan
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
    request = Request(k, is_share, rows, names, recipe, options, settings_for, strict)
    is_plain = weights is None and method == "auto" and not (options["warm"] or recipe.fills)
    model = from_covariance(x, request) if is_table and is_plain and recipe.center else None
    model = _from_source(x, weights, request) if model is None else model
    return dataclasses.replace(model, feature_names=names)


def _from_source(x: Any, weights: Any, request: Request) -> PCAResult:
    (source, operator), recipe, strict = _source(x, weights), request.recipe, request.strict
    most, settings = request.most(operator), request.settings_for(operator)
    is_moments = isinstance(x, Moments)
    is_table = not is_moments and is_array_like(x)
    plan_for = partial(request.plan, operator, is_moments)
    has_holes = recipe.fills and (is_traced(x) or bool(np.isnan(jax.device_get(x)).any()))

    def fit(count: int) -> PCAResult:
        arguments = source, request.rows, settings
        options: dict[str, Any] = {"target": Target(count), "recipe": recipe}
        try:
            if has_holes:
                return _enforced_with_holes(fit_with_holes(*arguments, **options), strict)
            program = fit_moments if is_moments else _fit_data
            return enforce(program(*arguments, plan=plan_for(count), **options), strict)
        except ValueError:
            if is_table and not is_traced(source):
                refuse_holes(operator.entries(), source[1], request.names, recipe.fills)
            raise

    if not request.is_share:
        return fit(most)
    estimate = partial(_estimated_count, source, settings, recipe=recipe) if is_table else None
    return fit_share(source, request.k, most, plan_for, fit, estimate)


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
        rows = scaled_deviations(summary, recipe.standardize)[0]
        entries = (rows, subspace.bases[1]) if rows.storage == "array" else None
        rest = variance_outside(variances, basis, core, entries)
        axes = Axes(vectors, deviations, basis, core, floor, rest)
        mean = (summary.mean[0], summary.mean_low[0])
        return pca_result(axes, scaling, mean, summary.concentration, info, recipe)

    operator = source[0].operator
    return over_batch(member, operator.batch_shape)(
        *source, start_from_rows(operator, rows, target.k)
    )
