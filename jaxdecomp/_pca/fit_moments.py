"""Fitting a PCA to moments: the user's, or on the host, those of a tall table."""

from functools import partial
from typing import Any

from jax import Array

from jaxdecomp._api.options import start_from_rows
from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import rescaled
from jaxdecomp._jax.dispatch import dispatched, on_numpy
from jaxdecomp._jax.double import has_more_digits, with_bits
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._linalg.products import real_diagonal
from jaxdecomp._linalg.scaling import power_of_two, reciprocal, root
from jaxdecomp._operators.convert import working_dtype
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pca.axes import (
    Axes,
    Recipe,
    choose_scaling,
    data_noise,
    pca_result,
    variance_outside,
)
from jaxdecomp._pca.covariance import MAX_COLUMNS, SUM_ERROR, is_tall_table
from jaxdecomp._pca.data import bessel, length
from jaxdecomp._pca.moments import Moments, in_one_pass, narrowed
from jaxdecomp._pca.request import Request, fit_share
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._pipeline import decompose, reads_entries
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._rounding import NULL_IN_DATA, default_tol
from jaxdecomp._solvers.plan import Plan


@dispatched
def fit_moments(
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


def from_covariance(x: Any, request: Request) -> PCAResult | None:
    """The host's fast path where it would form a covariance anyway, unless that falls short."""
    if not is_tall_table(x, request.rows, request.settings_for.keywords, request.strict):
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

    model = fit_share(x, request.k, most, plan_for, fit, None) if request.is_share else fit(most)
    return model if on_numpy(_is_resolved, moments, model, settings.tol) else None


@dispatched
def _fit_in_double(source: Moments, rows: Any, settings: Settings, **options: Any) -> PCAResult:
    model = fit_moments(source, rows, with_bits(settings, 64), **options)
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
