"""The PCA of a table with holes: the axes of its most likely Gaussian."""

from functools import partial
from typing import Any

from jax import Array

from jaxdecomp._api.options import start_from_rows
from jaxdecomp._backend import (
    barrier,
    constant,
    xp,
)
from jaxdecomp._failure import make_info
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.double import differentiable_in_double, with_bits
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._linalg.products import inner, squared
from jaxdecomp._linalg.scaling import epsilon, root
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pca.axes import Axes, Recipe, pca_result
from jaxdecomp._pca.data import Data, bessel, split_sum
from jaxdecomp._pca.maximum import differentiable_maximum, most_likely
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._pca.table import centred_table
from jaxdecomp._pipeline import decompose
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import NULL, NULL_IN_DATA
from jaxdecomp._solvers.plan import Plan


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
        table, columns = centred_table(data, weights, recipe, eps)
        # With d − 1 components the covariance is already any at all.
        d, scaling = data.operator.shape[1], columns.scaling
        k = min(target.k, d - 1)
        fixed, units = deferred(
            partial(most_likely, k, recipe.center), (table, columns, start, settings)
        )
        vector = differentiable_maximum(
            recipe.center, fixed.point, table, units, constant(settings)
        )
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
        shift = model.mean * scaling.scale * scaling.size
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
