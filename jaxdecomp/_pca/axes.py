"""From principal axes, however they were found, to a result in the units of the data."""

from functools import partial
from typing import NamedTuple

from jax import Array
from jax.tree_util import Partial

from jaxdecomp._backend import constant, when, xp
from jaxdecomp._failure import Info, rescaled
from jaxdecomp._jax.double import in_double
from jaxdecomp._jax.vanishing import vanishing
from jaxdecomp._linalg.products import (
    adjoint,
    column_norms,
    inner,
    largest,
    matmul,
    project_out,
    real_diagonal,
    squared,
)
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal, root
from jaxdecomp._operators.base import Operator
from jaxdecomp._pca.data import length, share_and_spare
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._rounding import CANCELLED, CONSTANT, MAX_FLOOR, NULL
from jaxdecomp._subspace.matrix_function import Curve, hermitian_function


class Recipe(NamedTuple):
    center: bool
    standardize: bool
    whiten: bool
    fills: bool  # whether holes are fitted


class Scaling(NamedTuple):
    """From columns in their own units to the matrix that is decomposed, with entries near 1."""

    factor: Array  # per column
    scale: Array  # per column: what `standardize` divides by
    size: Array  # the decomposed matrix times this is in the units of the result
    total: Array  # its total variance


def choose_scaling(unit: Array, variance: Array, resolution: Array, standardize: bool) -> Scaling:
    """`variance` is each column's, in units of `unit`², and `resolution` its entries' rounding."""
    if standardize:
        deviation = root(variance)
        deviation = xp.where(deviation * unit <= CONSTANT * resolution, 0, deviation)
        factor, size = reciprocal(deviation), xp.ones((), unit.dtype)
        scale = xp.where(deviation > 0, deviation * unit, 1)
    else:
        size = power_of_two(largest(constant(unit)))
        factor, scale = length(unit) / size, xp.ones_like(unit)
    return Scaling(factor, scale, size, xp.sum(variance * factor * factor))


def data_noise(resolution: Array, scaling: Scaling, vectors: Array) -> Array:
    """The deviation along each vector that rounding the data itself could cause."""
    per_column = constant(resolution / scaling.scale / scaling.size)
    return column_norms(xp.abs(constant(vectors)) * per_column[:, None])


class Axes(NamedTuple):
    vectors: Array  # (d, k)
    deviations: Array
    basis: Array
    core: Array  # the covariance in that basis
    floor: Array  # deviations below this are rounding error
    rest: Array  # the variance outside them


def _power(exponent: float, variances: Array) -> Array:
    return xp.where(variances > 0, xp.where(variances > 0, variances, 1) ** exponent, 0)


def pca_result(
    axes: Axes,
    scaling: Scaling,
    mean: tuple[Array, Array],
    concentration: Array,
    info: Info,
    recipe: Recipe,
) -> PCAResult:
    encoder = decoder = axes.vectors
    if recipe.whiten:
        # V Λ^p is Q T^p Qᴴ V. Through the core, its derivative keeps the coupling at ties.
        turn, null = inner(axes.basis, axes.vectors), constant(axes.floor) ** 2 / NULL

        def power(exponent: float) -> Array:
            curve = Curve.of(Partial(partial(_power, exponent)), axes.core, null)
            scaled = matmul(axes.basis, matmul(hermitian_function(curve, axes.core), turn))
            return xp.where(curve.points > 0, scaled, 0)

        size = scaling.size.astype(encoder.dtype)
        encoder, decoder = power(-0.5) / size, power(0.5) * size
    deviations = axes.deviations * scaling.size
    share, spare = share_and_spare(concentration)
    sqrt_degrees = root(spare / share)  # √(n − 1), for the effective n
    return PCAResult(
        components=adjoint(axes.vectors),
        explained_variance=deviations**2,
        explained_variance_ratio=axes.deviations**2 * reciprocal(scaling.total),
        singular_values=deviations * sqrt_degrees,
        mean=mean[0],
        scale=scaling.scale,
        noise_variance=axes.rest
        / max(len(axes.basis) - len(deviations), 1)
        * scaling.size
        * scaling.size,
        info=rescaled(info, scaling.size * constant(sqrt_degrees)),
        _mean_low=mean[1],
        _encoder=encoder,
        _decoder=adjoint(decoder),
        _basis=axes.basis,
        _core=axes.core * scaling.size * scaling.size,
        _fills=recipe.fills,
    )


def variance_outside(
    variances: Array, basis: Array, core: Array, data: tuple[Operator, Array] | None = None
) -> Array:
    """What the axes leave of the columns' `variances`. The `core` is the covariance in them.

    Column by column, so that one in large units does not drown the others. Where the difference
    cancels even so, it is measured on the `data`: the deviations, and their left vectors.
    """
    live = xp.sum(variances) - xp.sum(real_diagonal(core))
    if basis.shape[0] == basis.shape[1]:
        return xp.zeros_like(live)
    (variances, basis, core), eps = constant((variances, basis, core)), epsilon(live.dtype)
    left = variances - xp.sum(squared(basis) * real_diagonal(core), axis=1)
    rest = xp.sum(xp.where(left > MAX_FLOOR * eps * variances, left, 0))

    if data is not None:
        measured = partial(in_double, _squares_outside, (*constant(data), basis))
        rest = when(rest < CANCELLED * eps * xp.sum(variances), measured, rest)
    return rest + vanishing(live)


def _squares_outside(point: tuple[Operator, Array, Array]) -> Array:
    """On both sides. On one alone, the rounding of a basis would leave part of an outlier."""
    deviations, left, right = point
    rows = project_out(left, deviations.recentred().entries())
    return xp.sum(squared(project_out(right, adjoint(rows))))
