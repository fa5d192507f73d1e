"""The PCA of a table with holes: the most likely Gaussian, and its implicit derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxdecomp._api.options import start_from_rows
from jaxdecomp._backend import (
    barrier,
    batch_max,
    branch,
    constant,
    loop,
    repeat,
    select,
    xp,
)
from jaxdecomp._failure import make_info
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.double import differentiable_in_double, with_bits
from jaxdecomp._jax.rules import Along, deferred, linear_solve, with_tangent
from jaxdecomp._jax.transforms import over_batch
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
# The noise is at least this power of eps times the usual entries of the median column.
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
    usual: Array  # the noise that rounding its usual entries could pass for
    concentration: Array
    status: Array


def _prepared(
    data: Data, given: Array | None, recipe: Recipe, eps: float
) -> tuple[_Table, _Columns]:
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

    # Deviations from one of the entries are exact, however large the mean.
    x = xp.where(seen, x, 0)
    least = xp.argmin(xp.where(seen, xp.abs(x), xp.inf), axis=0, keepdims=True)
    origin = constant(xp.take_along_axis(x, least, 0)[0]) * recipe.center
    x = x - origin if data.low is None else x - origin + xp.where(seen, data.low, 0)
    typical = (
        xp.sum(shares * xp.abs(constant(x)) ** 0.25, axis=0) ** 4
    )  # which outliers hardly move
    offset = xp.sum(shares * x, axis=0) * recipe.center
    x = xp.where(seen, x - offset, 0)
    largest = constant(xp.max(xp.abs(x), axis=0))
    x /= power_of_two(largest)
    variance = xp.sum(shares * squared(x), axis=0)
    scaling = choose_scaling(
        xp.where(largest > 0, power_of_two(largest), 0),
        variance * bessel(concentration_of(shares)),
        xp.abs(origin) * eps ** (1 + (data.low is not None)),
        recipe.standardize,
    )
    status = first_fault(
        weight_fault(given),
        fault(~xp.all(xp.isfinite(variance)), Status.NOT_FINITE),
        fault(xp.any(present == 0) & xp.any(present > 0), Status.EMPTY_COLUMN),
    )
    table = _Table(xp.where(seen, x * scaling.factor, xp.nan), weights)
    spread = constant(xp.sqrt(variance) * scaling.factor)
    usual = constant(eps**_LEAST_NOISE * typical / power_of_two(largest) * scaling.factor)
    return table, _Columns(
        origin, offset, scaling, spread, usual, concentration_of(weights[:, 0]), status
    )


class _Units(NamedTuple):
    """A model as one real vector, in which a change of 1 is each column's whole spread."""

    columns: Array
    noise: Array
    least_noise: Array  # below this it is rounding error, and the likelihood has no bound

    def packed(self, model: Gaussian) -> Array:
        rows = (xp.vstack([model.loadings, model.mean]) / self.columns).ravel()
        parts = [rows.real, rows.imag] if xp.iscomplexobj(rows) else [rows]
        return xp.hstack(
            [*(x / len(self.columns) ** 0.5 for x in parts), model.deviation / self.noise]
        )

    def unpacked(self, vector: Array, table: _Table) -> Gaussian:
        rows = vector[:-1]
        if xp.iscomplexobj(table.rows):
            rows = rows[: len(rows) // 2] + 1j * rows[len(rows) // 2 :]
        rows = rows.reshape(-1, len(self.columns)) * self.columns * len(self.columns) ** 0.5
        return Gaussian(rows[:-1], rows[-1], xp.maximum(vector[-1] * self.noise, self.least_noise))

    def step(self, center: bool, table: _Table, vector: Array) -> Step:
        model, merit, noise = improved(self.unpacked(vector, table), *table, center)
        return Step(
            self.packed(model._replace(deviation=xp.maximum(model.deviation, self.least_noise))),
            merit,
            noise,
        )


def _first_guess(table: _Table, fill: Array, k: int, start: Array | None, seed: Array) -> Gaussian:
    """A rough PCA of the table with that `fill` in its holes."""
    filled = xp.where(xp.isnan(table.rows), fill, table.rows) * xp.sqrt(table.weights)
    (_, d), width = filled.shape, min(2 * k + 4, filled.shape[1])

    def power_step(_: Array, basis: Array) -> Array:
        return orthonormalize(inner(filled, matmul(filled, basis)), seed)

    basis = fill_block(xp.zeros((d, 0), filled.dtype) if start is None else start, width, seed)
    basis = loop(_POWER_STEPS, power_step, basis)
    scores = matmul(filled, basis)
    axes = matmul(basis, full_eigh(inner(scores, scores))[1][:, :k])
    scores = matmul(filled, axes)
    noise = xp.sum(squared(filled - matmul(scores, adjoint(axes)))) / (d - k)
    # A loading of zero would stay there.
    lengths = xp.sqrt(xp.maximum(column_sums(squared(scores)) - noise, noise / 100))
    return Gaussian(adjoint(axes * lengths), xp.zeros(d, filled.dtype), xp.sqrt(noise))


def _climbed(
    center: bool,
    table: _Table,
    spread: Array,
    usual: Array,
    first: Gaussian,
    tol: Array,
    limit: Array,
) -> tuple[Fixed, _Units]:
    typical, eps = xp.linalg.norm(spread) / len(spread) ** 0.5, epsilon(spread.dtype)
    # Well above the rounding of most residuals, or spare components would chase that.
    usual, coarsest = _median(usual), FLOOR * eps * typical
    least = xp.maximum(usual, coarsest)
    least = xp.where(least > 0, least, eps**2)
    noise = xp.maximum(first.deviation, xp.maximum(_median(spread) / 16, least))
    units = _Units(xp.maximum(spread, noise), noise, least)
    fixed = fixed_point(
        partial(units.step, center, table),
        units.packed(first),
        xp.maximum(_TOL_SHARE * tol, FLOOR * eps),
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
        sizes = xp.where((number == 0) & (columns.spread > 0), columns.spread, 1)
        scaled = table._replace(rows=table.rows / sizes)
        first = _first_guess(scaled, fill, k, start, settings.seed(4))
        limit = xp.where(
            columns.status == 0, xp.where(number == 0, _SHORT_FIT, settings.max_iter), 0
        )
        fixed, units = _climbed(
            center,
            scaled,
            columns.spread / sizes,
            columns.usual / sizes,
            first,
            settings.tol,
            limit,
        )

        def filled() -> Array:
            model = units.unpacked(fixed.point, scaled)
            return (
                matmul(posterior(model, scaled.rows).latent.T, model.loadings) + model.mean
            ) * sizes

        fill = branch(number == 0, filled, lambda: xp.zeros_like(fill))
        is_better = xp.where(
            fixed.converged == best[0].converged, ~(fixed.merit <= best[0].merit), fixed.converged
        )
        kept, units = select((number > 0) & is_better, (fixed, units), best)
        return number + 1, fill, (kept._replace(steps=best[0].steps + fixed.steps), units)

    zero, one = xp.zeros_like(settings.tol), xp.ones_like(settings.tol)
    units = _Units(columns.spread, one, one)
    origin = units.packed(
        Gaussian(xp.zeros((k, len(columns.spread)), table.rows.dtype), 0 * table.rows[0], zero)
    )
    nothing = (
        Fixed(xp.zeros_like(origin), zero, xp.bool_(False), xp.int32(0), zero - xp.inf),
        units,
    )
    first = xp.where(batch_max(_is_uneven(columns.spread)), 0, 2).astype(xp.int32)
    return repeat(lambda state: state[0] < 3, stage, (first, xp.zeros_like(table.rows), nothing))[2]


def _median(sizes: Array) -> Array:
    """Among the columns that are not constant."""
    return xp.sort(sizes)[len(sizes) - 1 - xp.sum(sizes > 0) // 2]


def _is_uneven(spread: Array) -> Array:
    return spread.max() > _UNEVEN * _median(spread)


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
            size, settings = power_of_two(xp.max(xp.abs(rhs))), point[3]
            size *= power_of_two(xp.linalg.norm(rhs / size))
            zero = xp.zeros_like(size)
            found = fixed_point(
                lambda x: Step(rhs / size + slope(x), zero, zero),
                rhs / size,
                settings.tol,
                xp.maximum(settings.max_iter, 1000),
            )
            return xp.where(found.residual < _STALLED_SOLVE, found.point * size, xp.nan)

        return solve

    def tangent(along: Along, vector: Array, _: Array, *rest: Any) -> Array:
        pushed = along(lambda _, table, units, __: units.step(center, table, vector).image)
        return linear_solve(apply, solver(False), solver(True), (vector, *rest), pushed)

    return with_tangent(tangent)(lambda vector, *_: vector)(vector, table, units, settings)


@dispatched
def fit_with_holes(
    source: tuple[Data, Array | None],
    rows: Any,
    settings: Settings,
    *,
    target: Target,
    recipe: Recipe,
) -> PCAResult:
    """The fit squares the range of the deviations, so it works in double precision."""
    operator = source[0].operator
    bits, eps = xp.finfo(operator.dtype).bits, epsilon(operator.dtype)

    def fitted(point: tuple[Data, Array | None, Array | None, Settings]) -> PCAResult:
        data, weights, start, settings = point
        table, columns = _prepared(data, weights, recipe, eps)
        # With d − 1 components the covariance is already any at all.
        d, scaling = data.operator.shape[1], columns.scaling
        k = min(target.k, d - 1)
        fixed, units = deferred(
            partial(_search, k, recipe.center), (table, columns, start, settings)
        )
        vector = _implicit(recipe.center, fixed.point, table, units, constant(settings))
        model, correction = units.unpacked(vector, table), bessel(columns.concentration)
        loadings = xp.pad(model.loadings, ((0, target.k - k), (0, 0))) * root(correction)
        noise = xp.where(scaling.total > 0, model.deviation**2 * correction, 0)

        subspace, inner_info = decompose(
            Singular.pose(Dense(loadings), target, settings, None, True), Plan()
        )
        (lengths, (vectors, _)), (core, _, errors) = subspace.pairs(start), subspace.unscaled()
        covariance = inner(core, core) + noise * xp.eye(target.k, dtype=core.dtype)
        floor = NULL_IN_DATA * errors + NULL * units.least_noise
        axes = Axes(
            vectors,
            root(lengths**2 + noise),
            subspace.bases[0],
            covariance,
            floor,
            noise * (d - target.k),
        )
        scaling = scaling._replace(total=xp.sum(squared(loadings)) + d * noise)
        shift = columns.offset + model.mean * scaling.scale * scaling.size
        converged = fixed.converged & inner_info.converged
        info = make_info(
            columns.status,
            converged,
            fixed.residual * constant(axes.deviations),
            fixed.steps * k,
        )
        mean, low = split_sum(columns.origin, shift)
        rounded = barrier(with_bits(constant(mean), bits)).astype(mean.dtype) - constant(mean)
        means = mean + rounded, low - rounded  # the first keeps all its digits in the result
        return pca_result(axes, scaling, means, columns.concentration, info, recipe)

    def member(*arguments: Any) -> PCAResult:
        return differentiable_in_double(fitted, (*arguments, settings))

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(*source, start)
