"""Fitting a PCA, to data or to its moments."""

import dataclasses
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_k,
    check_method,
    make_settings,
    start_from_rows,
    use_of,
)
from jaxdecomp._failure import ConvergenceError, rescaled
from jaxdecomp._jax.double import in_double, may_double
from jaxdecomp._jax.transforms import beside, compiled, is_traced, over_batch
from jaxdecomp._kernels.products import column_norms, inner, real_diagonal
from jaxdecomp._kernels.scaling import power_of_two, reciprocal, root
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.centred import Centred
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.survey import Survey
from jaxdecomp._pca.axes import Axes, Recipe, Scaling, choose_scaling, pca_result, variance_outside
from jaxdecomp._pca.data import Data, Summary, bessel, is_array_like, length, samples, summarize
from jaxdecomp._pca.holes import holes_as_nan, refuse_holes
from jaxdecomp._pca.missing import fit_with_holes, needs_double
from jaxdecomp._pca.moments import Moments
from jaxdecomp._pca.names import column_order, names_of
from jaxdecomp._pca.padding import may_pad, roomier_k
from jaxdecomp._pca.result import PCAResult, first_components, with_single_mean
from jaxdecomp._pipeline import decompose, reads_entries, run
from jaxdecomp._problems.base import Problem, Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rank import Found, Ranking, host_maximum
from jaxdecomp._rounding import NULL_IN_DATA
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.choose import choose
from jaxdecomp._solvers.direct import Direct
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
    rows, names = init, x.feature_names if isinstance(x, Moments) else names_of(x)
    if isinstance(init, PCAResult):
        order = column_order(names, init.feature_names)
        rows = init.components if order is None else init.components[..., np.array(order)]
        names = names or init.feature_names
    is_table = not isinstance(x, Moments) and is_array_like(x)
    is_share = isinstance(k, numbers.Real) and not isinstance(k, numbers.Integral)
    if recipe.fills and not is_table:
        raise ValueError('missing="fit" takes a dense table, with NaN for its holes')
    if recipe.fills and is_share:
        raise ValueError('missing="fit" takes an integer k, since each k is a fit of its own')
    x = holes_as_nan(x) if is_table else x
    fit: Callable[..., PCAResult]
    kind: type[Problem]
    pads = (
        may_pad(x)
        and method == "auto"
        and init is max_iter is None
        and not is_traced((weights, tol, key, strict))
    )
    if isinstance(x, Moments):
        if weights is not None:
            raise ValueError("moments have no rows to weight; pass weights to moments(x) instead")
        source: Any = dataclasses.replace(x, feature_names=None)
        operator: Operator = Dense(x._spread)
        method, kind, fit = "lanczos" if method == "randomized" else method, Hermitian, _fit_moments
        shape = operator.shape
    else:
        source = samples(x, weights, pads)
        operator, kind, fit = source[0].operator, Singular, _fit_data
        shape = x.shape if pads else operator.shape
        check_rows(shape)
    count = check_k(None if is_share else k, shape)
    settings = make_settings(operator, tol, max_iter, key)
    has_holes = recipe.fills and (is_traced(x) or bool(np.isnan(jax.device_get(x)).any()))

    def solver_for(count: int) -> Solver:
        use = use_of(init, max_iter, strict)
        return choose(kind, operator, Target(count), method, start=use, left_wanted=False)

    def fit_with(count: int, solver: Solver, found: Found | None = None) -> PCAResult:
        program = partial(fit_with_holes if has_holes else fit, target=Target(count), recipe=recipe)
        try:
            if has_holes:
                checked = partial(run, program, solver=solver, strict=strict)
                return _with_holes(checked, recipe, source, rows, settings)
            return run(program, source, rows, settings, found, solver=solver, strict=strict)
        except ValueError:
            if is_table and not is_traced(source):
                refuse_holes(operator.entries(), source[1], names, recipe.fills)
            raise
        except ConvergenceError as error:
            raise ConvergenceError(_SLOW_FIT, error.result) if has_holes else error from None

    if is_share:
        pose = None if isinstance(x, Moments) else _Deviations(recipe)
        ranking = Ranking(operator, source, pose, settings, solver_for)
        model = _fit_share(ranking, fit_with, float(k))  # type: ignore[arg-type]
        # Spare rows add no components.
        model = first_components(model, min(model.components.shape[-2], count))
    elif has_holes:
        model = fit_with(count, Direct())
    else:
        room = roomier_k(count, shape) if pads else count
        model = first_components(fit_with(room, solver_for(room)), count)
    return dataclasses.replace(model, feature_names=names)


def _with_holes(fit: Callable[..., PCAResult], recipe: Recipe, *arguments: Any) -> PCAResult:
    """The fit squares the range of the deviations, so uneven columns get twice the digits."""
    arguments = jax.tree.map(jnp.asarray, arguments)
    if not may_double(arguments) or not jax.device_get(needs_double(arguments[0], recipe=recipe)):
        return fit(*arguments, None)
    return in_double(lambda *wide: with_single_mean(fit(*wide, None)), *arguments)


def check_rows(shape: tuple[int, ...]) -> None:
    if shape[0] < 2:
        raise ValueError(
            "a variance divides by n − 1, so it takes at least two rows (samples), "
            f"but the shape is {shape}"
        )


def _fit_share(ranking: Ranking, fit_with: Callable[..., PCAResult], share: float) -> PCAResult:
    """The fewest components that explain more than `share` of the variance, in every member."""
    if not 0 < share < 1:
        raise ValueError(f"a float k is a share of the variance, between 0 and 1; got {share}")
    if is_traced(ranking.source):
        raise TypeError(
            "a float k makes the result's shape depend on the data, which jit, vmap and grad "
            "do not allow; find the number of components outside them, and pass that integer"
        )

    def with_count(*arguments: Any) -> tuple[PCAResult, int]:
        model = fit_with(*arguments)
        return model, host_maximum(
            _count_above(model.explained_variance_ratio, beside(model, share, model.scale.dtype))
        )

    error = beside(ranking.source, (1 - share) ** 0.5, ranking.settings.tol.dtype)
    model, count = ranking.fewest(error, with_count)
    return first_components(model, count)


@compiled
def _count_above(ratios: Array, share: Array) -> Array:
    explained = jnp.cumsum(ratios, axis=-1)
    return jnp.sum((explained <= share) & (explained > 0), axis=-1) + 1


@dataclasses.dataclass(frozen=True)
class _Deviations:
    """A `Pose`."""

    recipe: Recipe

    def __call__(self, source: Any, settings: Settings, target: Target) -> tuple[Singular, Array]:
        summary = summarize(source[0], source[1], self.recipe.center)
        problem, scaling = pose_deviations(
            summary, self.recipe.standardize, None, settings, target, False
        )
        return problem, scaling.total / problem.survey.scale**2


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
    one = jnp.ones_like(scaling.size)
    # Of an array, the summary has seen every entry already.
    seen = Survey(one, 0 * one, summary.status, 0) if operator.storage == "array" else None
    problem = Singular.pose(operator, target, settings, start, by_entries, seen)
    survey = problem.survey._replace(status=first_fault(summary.status, problem.survey.status))
    return dataclasses.replace(problem, survey=survey, faint=summary.faint), scaling


def data_noise(resolution: Array, scaling: Scaling, vectors: Array) -> Array:
    """The deviation along each vector that rounding the data itself could cause."""
    per_column = lax.stop_gradient(resolution / scaling.scale / scaling.size)
    return column_norms(jnp.abs(lax.stop_gradient(vectors)) * per_column[:, None])


def null_deviations(summary: Summary, scaling: Scaling, subspace: Subspace) -> Array:
    """For each axis, the deviation below which it is rounding error."""
    rows, columns = summary.deviations.shape
    noise = data_noise(summary.resolution[0], scaling, subspace.bases[0])
    return NULL_IN_DATA * subspace.unscaled()[2] + noise * max(1, columns / rows) ** 0.5


@compiled
def _fit_data(
    source: tuple[Data, Array | None],
    rows: Any,
    settings: Settings,
    found: Found | None,
    *,
    target: Target,
    solver: Solver,
    recipe: Recipe,
) -> PCAResult:
    def member(
        data: Data, weights: Array | None, start: Array | None, found: Found | None
    ) -> PCAResult:
        summary = summarize(data, weights, recipe.center)
        by_entries = reads_entries(summary.deviations, solver)
        problem, scaling = pose_deviations(
            summary, recipe.standardize, start, settings, target, by_entries
        )
        subspace, info = decompose(
            dataclasses.replace(problem, known=found and found.pairs), solver
        )
        # A variance moves twice as far as its deviation.
        subspace = subspace._replace(resolution=subspace.resolution._replace(share=0.5))
        (deviations, (vectors, _)), core = subspace.pairs(start), subspace.unscaled()[0]
        floor = null_deviations(summary, scaling, subspace)
        basis, core = subspace.bases[0], inner(core, core)
        variances = summary.variance[0] * bessel(summary.concentration) * scaling.factor**2
        fixed = lax.stop_gradient(scaled_deviations(summary, recipe.standardize)[0])
        rest = variance_outside(
            variances, basis, core, fixed.entries if fixed.storage == "array" else None
        )
        axes = Axes(vectors, deviations, basis, core, floor, rest)
        mean = (summary.mean[0], summary.mean_low[0])
        return pca_result(axes, scaling, mean, summary.concentration, info, recipe)

    operator = source[0].operator
    return over_batch(member, operator.batch_shape)(
        *source, start_from_rows(operator, rows, target.k), found
    )


@compiled
def _fit_moments(
    source: Moments,
    rows: Any,
    settings: Settings,
    found: Found | None,
    *,
    target: Target,
    solver: Solver,
    recipe: Recipe,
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
        scaling = choose_scaling(
            unit, real_diagonal(spread), m._resolution * recipe.center, recipe.standardize
        )
        factor = scaling.factor.astype(dtype)
        covariance = Dense(spread * factor * factor[:, None])
        by_entries = reads_entries(covariance, solver, hermitian=True)
        problem = Hermitian.pose(covariance, target, settings, start, by_entries)
        subspace, info = decompose(problem, solver)
        (variances, (vectors,)), (core, _, errors) = subspace.pairs(start), subspace.unscaled()
        deviations, (basis,) = root(variances), subspace.bases
        floor = jnp.sqrt(NULL_IN_DATA * errors) + data_noise(m._resolution, scaling, basis)
        rest = variance_outside(real_diagonal(covariance.matrix), basis, core)
        axes = Axes(vectors, deviations, basis, core, floor, rest)
        info = rescaled(info, reciprocal(lax.stop_gradient(jnp.maximum(deviations, floor))))
        return pca_result(axes, scaling, mean, m._concentration, info, recipe)

    start = start_from_rows(Dense(source._spread), rows, target.k)
    return over_batch(member, source.weight.shape)(source, start)
