"""The PCA of a table with holes: the most likely Gaussian, and its implicit derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._api.options import start_from_rows
from jaxdecomp._backend import batch_max, select
from jaxdecomp._failure import make_info
from jaxdecomp._jax.rules import Along, deferred, linear_solve, with_tangent
from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._linalg.anderson import Fixed, Step, fixed_point
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import adjoint, column_sums, inner, matmul, squared
from jaxdecomp._linalg.random import fill_block
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal, root
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pca.axes import Axes, Recipe, Scaling, choose_scaling, pca_result
from jaxdecomp._pca.data import Data, bessel, concentration_of, split_sum, weight_fault
from jaxdecomp._pca.likelihood import Gaussian, improved, posterior
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._pipeline import decompose
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import FLOOR, NULL, NULL_IN_DATA
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._status import Status, fault, first_fault

# A step is far shorter than the way that is left, so it must fall below this share of `tol`.
_TOL_SHARE = 0.1
_POWER_STEPS, _SHORT_FIT = 4, 10
# Columns are uneven if the widest is this many times the median.
_UNEVEN = 8
# The noise is at least this power of eps times the median column.
_LEAST_NOISE = 0.65
# A solve for the derivative that stalls above this relative residual has failed.
_STALLED_SOLVE = 1e-2


class _Table(NamedTuple):
    rows: Array  # centred and scaled, with NaN for holes
    weights: Array  # (n, 1); they add up to 1


class _Columns(NamedTuple):
    origin: Array
    offset: Array  # of the mean of the cells from `origin`
    scaling: Scaling
    spread: Array  # of each column of the table
    concentration: Array
    status: Array


def _prepared(data: Data, given: Array | None, recipe: Recipe) -> tuple[_Table, _Columns]:
    x, real = data.operator.entries(), jnp.finfo(data.operator.dtype).dtype
    given = jnp.ones(len(x), real) if given is None else given
    seen = ~jnp.isnan(x) & (given != 0)[:, None]
    # An empty row says nothing, and so does not count.
    weights = jnp.where(jnp.any(seen, axis=1), given / power_of_two(jnp.max(given)), 0)[:, None]
    weights *= reciprocal(jnp.sum(weights))
    shares = jnp.where(seen, weights, 0)
    present = jnp.sum(shares, axis=0)
    shares *= reciprocal(present)

    # Deviations from one of the entries are exact, however large the mean.
    x = jnp.where(seen, x, 0)
    least = jnp.argmin(jnp.where(seen, jnp.abs(x), jnp.inf), axis=0, keepdims=True)
    origin = lax.stop_gradient(jnp.take_along_axis(x, least, 0)[0]) * recipe.center
    x = x - origin if data.low is None else x - origin + jnp.where(seen, data.low, 0)
    offset = jnp.sum(shares * x, axis=0) * recipe.center
    x = jnp.where(seen, x - offset, 0)
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), axis=0))
    x /= power_of_two(largest)
    variance = jnp.sum(shares * squared(x), axis=0)
    scaling = choose_scaling(
        jnp.where(largest > 0, power_of_two(largest), 0),
        variance * bessel(concentration_of(shares)),
        jnp.abs(origin) * epsilon(real) ** (1 + (data.low is not None)),
        recipe.standardize,
    )
    status = first_fault(
        weight_fault(given),
        fault(~jnp.all(jnp.isfinite(variance)), Status.NOT_FINITE),
        fault(jnp.any(present == 0) & jnp.any(present > 0), Status.EMPTY_COLUMN),
    )
    table = _Table(jnp.where(seen, x * scaling.factor, jnp.nan), weights)
    spread = lax.stop_gradient(jnp.sqrt(variance) * scaling.factor)
    return table, _Columns(origin, offset, scaling, spread, concentration_of(weights[:, 0]), status)


class _Units(NamedTuple):
    """A model as one real vector, in which a change of 1 is each column's whole spread."""

    columns: Array
    noise: Array
    least_noise: Array  # below this it is rounding error, and the likelihood has no bound

    def packed(self, model: Gaussian) -> Array:
        rows = (jnp.vstack([model.loadings, model.mean]) / self.columns).ravel()
        parts = [rows.real, rows.imag] if jnp.iscomplexobj(rows) else [rows]
        return jnp.hstack(
            [*(x / len(self.columns) ** 0.5 for x in parts), model.deviation / self.noise]
        )

    def unpacked(self, vector: Array, table: _Table) -> Gaussian:
        rows = (
            lax.complex(*jnp.split(vector[:-1], 2)) if jnp.iscomplexobj(table.rows) else vector[:-1]
        )
        rows = rows.reshape(-1, len(self.columns)) * self.columns * len(self.columns) ** 0.5
        return Gaussian(rows[:-1], rows[-1], jnp.maximum(vector[-1] * self.noise, self.least_noise))

    def step(self, center: bool, table: _Table, vector: Array) -> Step:
        model, merit, noise = improved(self.unpacked(vector, table), *table, center)
        return Step(
            self.packed(model._replace(deviation=jnp.maximum(model.deviation, self.least_noise))),
            merit,
            noise,
        )


def _first_guess(table: _Table, fill: Array, k: int, start: Array | None, seed: Array) -> Gaussian:
    """A rough PCA of the table with that `fill` in its holes."""
    filled = jnp.where(jnp.isnan(table.rows), fill, table.rows) * jnp.sqrt(table.weights)
    (_, d), width = filled.shape, min(2 * k + 4, filled.shape[1])

    def power_step(_: Array, basis: Array) -> Array:
        return orthonormalize(inner(filled, matmul(filled, basis)), seed)

    basis = fill_block(jnp.zeros((d, 0), filled.dtype) if start is None else start, width, seed)
    basis = lax.fori_loop(0, _POWER_STEPS, power_step, basis)
    scores = matmul(filled, basis)
    axes = matmul(basis, full_eigh(inner(scores, scores))[1][:, :k])
    scores = matmul(filled, axes)
    noise = jnp.sum(squared(filled - matmul(scores, adjoint(axes)))) / (d - k)
    # A loading of zero would stay there.
    lengths = jnp.sqrt(jnp.maximum(column_sums(squared(scores)) - noise, noise / 100))
    return Gaussian(adjoint(axes * lengths), jnp.zeros(d, filled.dtype), jnp.sqrt(noise))


def _climbed(
    center: bool, table: _Table, spread: Array, first: Gaussian, tol: Array, limit: Array
) -> tuple[Fixed, _Units]:
    typical, eps = jnp.linalg.norm(spread) / len(spread) ** 0.5, epsilon(spread.dtype)
    # Well above the rounding of most residuals, or spare components would chase that.
    usual, coarsest = eps**_LEAST_NOISE * jnp.median(spread), FLOOR * eps * typical
    least = jnp.maximum(usual, coarsest)
    least = jnp.where(least > 0, least, eps**2)
    noise = jnp.maximum(first.deviation, jnp.maximum(usual / eps**0.5, least))
    units = _Units(jnp.maximum(spread, noise), noise, least)
    fixed = fixed_point(
        partial(units.step, center, table),
        units.packed(first),
        jnp.maximum(_TOL_SHARE * tol, FLOOR * eps),
        limit,
    )
    # The rounding of a column in far larger units must not pass for the noise of the others.
    drowned = (
        (coarsest > usual)
        & (usual > 0)
        & (units.unpacked(fixed.point, table).deviation < FLOOR * coarsest)
    )
    return fixed._replace(converged=fixed.converged & ~drowned), units


def _search(
    k: int, center: bool, point: tuple[_Table, _Columns, Array | None, Settings]
) -> tuple[Fixed, _Units]:
    """It climbs from the table with its holes at the means.

    In a column of large units those holes look like a component, which can be a trap. So there it
    first climbs from holes that a short fit in even units has filled, and keeps the better end.
    """
    table, columns, start, settings = point
    State = tuple[Array, Array, tuple[Fixed, _Units]]

    def stage(state: State) -> State:
        number, fill, best = state
        sizes = jnp.where((number == 0) & (columns.spread > 0), columns.spread, 1)
        scaled = table._replace(rows=table.rows / sizes)
        first = _first_guess(scaled, fill, k, start, settings.seed(4))
        limit = jnp.where(
            columns.status == 0, jnp.where(number == 0, _SHORT_FIT, settings.max_iter), 0
        )
        fixed, units = _climbed(center, scaled, columns.spread / sizes, first, settings.tol, limit)

        def filled() -> Array:
            model = units.unpacked(fixed.point, scaled)
            return (
                matmul(posterior(model, scaled.rows).latent.T, model.loadings) + model.mean
            ) * sizes

        fill = lax.cond(number == 0, filled, lambda: jnp.zeros_like(fill))
        is_better = jnp.where(
            fixed.converged == best[0].converged, ~(fixed.merit <= best[0].merit), fixed.converged
        )
        kept, units = select((number > 0) & is_better, (fixed, units), best)
        return number + 1, fill, (kept._replace(steps=best[0].steps + fixed.steps), units)

    zero, one = jnp.zeros_like(settings.tol), jnp.ones_like(settings.tol)
    units = _Units(columns.spread, one, one)
    origin = units.packed(
        Gaussian(jnp.zeros((k, len(columns.spread)), table.rows.dtype), 0 * table.rows[0], zero)
    )
    nothing = (
        Fixed(jnp.zeros_like(origin), zero, jnp.bool_(False), jnp.int32(0), zero - jnp.inf),
        units,
    )
    first = jnp.where(batch_max(_is_uneven(columns.spread)), 0, 2).astype(jnp.int32)
    return lax.while_loop(
        lambda state: state[0] < 3, stage, (first, jnp.zeros_like(table.rows), nothing)
    )[2]


def _is_uneven(spread: Array) -> Array:
    return spread.max() > _UNEVEN * jnp.median(spread)


def _implicit(
    center: bool, vector: Array, table: _Table, units: _Units, settings: Settings
) -> Array:
    """The fixed point θ = F(θ, table), with the derivative (I − ∂F/∂θ) dθ = ∂F/∂table."""
    Point = tuple[Array, _Table, _Units, Settings]

    def step(point: Point, vector: Array) -> Array:
        return point[2].step(center, point[1], vector).image

    def apply(point: Point, x: Array) -> Array:
        return x - jax.jvp(partial(step, point), point[:1], (x,))[1]

    def solver(transposed: bool) -> Callable[[Point, Array], Array]:
        def solve(point: Point, rhs: Array) -> Array:
            if transposed:
                pull = jax.vjp(partial(step, point), point[0])[1]
                slope: Any = lambda x: pull(x)[0]  # noqa: E731
            else:
                slope = jax.linearize(partial(step, point), point[0])[1]
            size, settings = power_of_two(jnp.max(jnp.abs(rhs))), point[3]
            size *= power_of_two(jnp.linalg.norm(rhs / size))
            zero = jnp.zeros_like(size)
            found = fixed_point(
                lambda x: Step(rhs / size + slope(x), zero, zero),
                rhs / size,
                settings.tol,
                jnp.maximum(settings.max_iter, 1000),
            )
            return jnp.where(found.residual < _STALLED_SOLVE, found.point * size, jnp.nan)

        return solve

    def tangent(along: Along, vector: Array, _: Array, *rest: Any) -> Array:
        pushed = along(lambda _, table, units, __: units.step(center, table, vector).image)
        return linear_solve(apply, solver(False), solver(True), (vector, *rest), pushed)

    return with_tangent(tangent)(lambda vector, *_: vector)(vector, table, units, settings)


@compiled
def fit_with_holes(
    source: tuple[Data, Array | None],
    rows: Any,
    settings: Settings,
    *,
    target: Target,
    recipe: Recipe,
) -> PCAResult:
    def member(data: Data, weights: Array | None, start: Array | None) -> PCAResult:
        table, columns = _prepared(data, weights, recipe)
        # With d − 1 components the covariance is already any at all.
        d, scaling = data.operator.shape[1], columns.scaling
        k = min(target.k, d - 1)
        fixed, units = deferred(
            partial(_search, k, recipe.center), (table, columns, start, settings)
        )
        vector = _implicit(recipe.center, fixed.point, table, units, lax.stop_gradient(settings))
        model, correction = units.unpacked(vector, table), bessel(columns.concentration)
        loadings = jnp.pad(model.loadings, ((0, target.k - k), (0, 0))) * root(correction)
        noise = jnp.where(scaling.total > 0, model.deviation**2 * correction, 0)

        subspace, inner_info = decompose(
            Singular.pose(Dense(loadings), target, settings, None, True), Plan()
        )
        (lengths, (vectors, _)), (core, _, errors) = subspace.pairs(start), subspace.unscaled()
        covariance = inner(core, core) + noise * jnp.eye(target.k, dtype=core.dtype)
        floor = NULL_IN_DATA * errors + NULL * units.least_noise
        axes = Axes(
            vectors,
            root(lengths**2 + noise),
            subspace.bases[0],
            covariance,
            floor,
            noise * (d - target.k),
        )
        scaling = scaling._replace(total=jnp.sum(squared(loadings)) + d * noise)
        shift = columns.offset + model.mean * scaling.scale * scaling.size
        converged = fixed.converged & inner_info.converged
        info = make_info(
            columns.status,
            converged,
            fixed.residual * lax.stop_gradient(axes.deviations),
            fixed.steps * k,
        )
        return pca_result(
            axes, scaling, split_sum(columns.origin, shift), columns.concentration, info, recipe
        )

    operator = source[0].operator
    return over_batch(member, operator.batch_shape)(
        *source, start_from_rows(operator, rows, target.k)
    )


@compiled
def needs_double(source: tuple[Data, Array | None], *, recipe: Recipe) -> Array:
    """Whether some member's columns are so uneven that single precision may not do."""

    def member(data: Data, weights: Array | None) -> Array:
        return _is_uneven(_prepared(data, weights, recipe)[1].spread)

    return jnp.any(over_batch(member, source[0].operator.batch_shape)(*source))
