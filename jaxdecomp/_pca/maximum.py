"""The most likely Gaussian for a table with holes, and its implicit derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxdecomp._backend import (
    batch_max,
    branch,
    loop,
    repeat,
    select,
    xp,
)
from jaxdecomp._jax.rules import Along, linear_solve, with_tangent
from jaxdecomp._linalg.anderson import Fixed, Step, fixed_point
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import adjoint, column_sums, inner, matmul, squared
from jaxdecomp._linalg.random import fill_block
from jaxdecomp._linalg.scaling import epsilon, power_of_two
from jaxdecomp._pca.likelihood import Gaussian, improved, posterior
from jaxdecomp._pca.table import Columns, Table
from jaxdecomp._problems.records import Settings
from jaxdecomp._rounding import FLOOR

# A step is far shorter than the way that is left, so it must fall below this share of `tol`.
_TOL_SHARE = 0.1
_POWER_STEPS, _SHORT_FIT = 4, 10
# Columns are uneven if the widest is this many times the median.
_UNEVEN = 8
# A solve for the derivative that stalls above this relative residual has failed.
_STALLED_SOLVE = 1e-2


class Units(NamedTuple):
    """A model as one real vector, in which a change of 1 is as large as what it changes."""

    sizes: Array  # (k + 1, d), for the loadings and the mean
    noise: Array
    least_noise: Array  # below this it is rounding error, and the likelihood has no bound

    def packed(self, model: Gaussian) -> Array:
        rows = (xp.vstack([model.loadings, model.mean]) / self.sizes).ravel()
        parts = [rows.real, rows.imag] if xp.iscomplexobj(rows) else [rows]
        return xp.hstack(
            [*(x / self.sizes.shape[1] ** 0.5 for x in parts), model.deviation / self.noise]
        )

    def unpacked(self, vector: Array, table: Table) -> Gaussian:
        rows = vector[:-1]
        if xp.iscomplexobj(table.rows):
            rows = rows[: len(rows) // 2] + 1j * rows[len(rows) // 2 :]
        rows = rows.reshape(self.sizes.shape) * self.sizes * self.sizes.shape[1] ** 0.5
        return Gaussian(rows[:-1], rows[-1], xp.maximum(vector[-1] * self.noise, self.least_noise))

    def step(self, center: bool, table: Table, vector: Array) -> Step:
        model, merit, noise = improved(self.unpacked(vector, table), *table, center)
        return Step(
            self.packed(model._replace(deviation=xp.maximum(model.deviation, self.least_noise))),
            merit,
            noise,
        )


def _first_guess(
    center: bool, table: Table, fill: Array, k: int, start: Array | None, seed: Array
) -> Gaussian:
    """A rough PCA of the table with that `fill` in its holes."""
    filled = xp.where(xp.isnan(table.rows), fill, table.rows)
    mean = column_sums(table.weights * filled) * center
    filled = (filled - mean) * xp.sqrt(table.weights)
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
    return Gaussian(adjoint(axes * lengths), mean, xp.sqrt(noise))


def _climbed(
    center: bool,
    table: Table,
    spread: Array,
    usual: Array,
    first: Gaussian,
    tol: Array,
    limit: Array,
) -> tuple[Fixed, Units]:
    eps = epsilon(spread.dtype)
    typical = (xp.sum(squared(first.loadings)) / len(spread) + first.deviation**2) ** 0.5
    # Well above the rounding of most residuals, or spare components would chase that.
    usual, coarsest = _median(usual), FLOOR * eps * typical
    least = xp.maximum(usual, coarsest)
    least = xp.where(least > 0, least, eps**2)
    ordinary = _median(spread)
    noise = xp.maximum(first.deviation, xp.maximum(ordinary / 16, least))
    # The component of an outlier is far longer than the spread, and must not drown the others.
    spread = xp.maximum(spread, noise)
    lengths = xp.sqrt(xp.mean(squared(first.loadings / spread), axis=1))
    lengths = xp.maximum(xp.append(lengths, xp.max(lengths, initial=0)), 1)
    units = Units(lengths[:, None] * spread, noise, least)
    fixed = fixed_point(
        partial(units.step, center, table),
        units.packed(first),
        xp.maximum(_TOL_SHARE * tol, FLOOR * eps),
        limit,
    )
    # The rounding of a column in far larger units must not pass for the noise of the others.
    found = units.unpacked(fixed.point, table).deviation
    is_rounding = (found < FLOOR * coarsest) | ((found > ordinary) & (found < coarsest / eps**0.5))
    drowned = (coarsest > usual) & (usual > 0) & is_rounding
    return fixed._replace(converged=fixed.converged & ~drowned), units


def most_likely(
    k: int, center: bool, point: tuple[Table, Columns, Array | None, Settings]
) -> tuple[Fixed, Units]:
    """It climbs from the table with its holes at the medians.

    In a column of large units those holes look like a component, which can be a trap. So there it
    first climbs from holes that a short fit in even units has filled, and keeps the better end.
    """
    table, columns, start, settings = point
    State = tuple[Array, Array, tuple[Fixed, Units]]

    def stage(state: State) -> State:
        number, fill, best = state
        sizes = xp.where((number == 0) & (columns.spread > 0), columns.spread, 1)
        scaled = table._replace(rows=table.rows / sizes)
        first = _first_guess(center, scaled, fill, k, start, settings.seed(4))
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
    units = Units(xp.ones((k + 1, len(columns.spread)), one.dtype), one, one)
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


def differentiable_maximum(
    center: bool, vector: Array, table: Table, units: Units, settings: Settings
) -> Array:
    """The fixed point θ = F(θ, table), with the derivative (I − ∂F/∂θ) dθ = ∂F/∂table."""
    Point = tuple[Array, Table, Units, Settings]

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
