"""Probabilistic PCA on the cells that were seen (Tipping and Bishop, 1999).

A row is z B + mean + noise, where z has k independent entries of variance 1. Holes are NaN.
"""

import math
from typing import NamedTuple

import jax
from jax import Array

from jaxdecomp._backend import branch, constant, xp
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.masks import triu
from jaxdecomp._linalg.products import adjoint, column_sums, inner, matmul, real_diagonal, squared
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._linalg.svd import full_svd
from jaxdecomp._linalg.sweep import inverses
from jaxdecomp._operators.dense import CACHED_ENTRIES, sum_over_slabs

# A sum over up to this many components is written out, which a CPU runs ten times as fast.
_WRITTEN_OUT = 64
_STEEP = 16  # times the noise


class Gaussian(NamedTuple):
    loadings: Array  # B, (k, d)
    mean: Array  # (d,)
    deviation: Array  # of the noise


class Posterior(NamedTuple):
    """Of each row's z, given its cells. The rows are the last axis, except in `residuals`."""

    latent: Array  # (k, n)
    spread: Array  # (k, k, n), the covariance
    residuals: Array  # (n, d); zero at holes
    log_density: Array


def log_density(
    count: Array | int, log_determinant: Array, distance: Array, is_complex: bool
) -> Array:
    """Of a Gaussian in `count` dimensions, at this squared Mahalanobis `distance`."""
    if is_complex:
        return -(count * math.log(math.pi) + log_determinant + distance)
    return -(count * math.log(2 * math.pi) + log_determinant + distance) / 2


def _times(vectors: Array, matrices: Array) -> Array:
    return column_sums(vectors[:, None] * matrices, written_out=_WRITTEN_OUT)


def posterior(model: Gaussian, rows: Array) -> Posterior:
    (k, d), seen = model.loadings.shape, ~xp.isnan(rows)
    loadings, centred = (
        model.loadings / model.deviation,
        xp.where(seen, rows, model.mean) - model.mean,
    )
    pairs = (loadings[:, None] * loadings.conj()).reshape(k * k, d)
    precision = matmul(pairs, seen.T.astype(rows.dtype)).reshape(k, k, len(rows))
    spread, log_determinant = inverses(precision + xp.eye(k, dtype=rows.dtype)[..., None])

    def corrected(latent: Array, residuals: Array) -> tuple[Array, Array]:
        latent += _times(matmul(residuals, loadings.T.conj() / model.deviation).T - latent, spread)
        return latent, xp.where(seen, centred - matmul(latent.T, model.loadings), 0)

    # A second pass mends what rounding large loadings did to the small.
    first = corrected(xp.zeros((k, len(rows)), rows.dtype), centred)
    steep = xp.any(xp.abs(constant(loadings)) > _STEEP)
    latent, residuals = branch(steep, lambda: corrected(*first), lambda: first)
    count = xp.sum(seen, axis=1, dtype=model.deviation.dtype)
    distance = xp.sum(squared(residuals / model.deviation), axis=1) + xp.sum(
        squared(latent), axis=0
    )
    log_determinant += 2 * count * xp.log(model.deviation)
    return Posterior(
        latent,
        spread,
        residuals,
        log_density(count, log_determinant, distance, xp.iscomplexobj(rows)),
    )


class _Sums(NamedTuple):
    """Weighted, over the rows, with z̃ = (z − z₀, 1), where z₀ is the z of the median row."""

    by_column: Array  # (k + 1, k + 1, d): E z̃ᴴ z̃, where that column was seen
    overall: Array  # the same, for all rows
    targets: Array  # (k + 1, d): z̃ᴴ times the cells
    misfit: Array  # the expected sum of the squared noise
    likelihood: Array
    size: Array  # of its terms


def _sums(point: tuple[Array, Array, tuple[Gaussian, Array]]) -> _Sums:
    rows, weights = point[0], point[1][:, 0]
    model, usual = jax.tree.map(lambda x: x[0], point[2])
    found, seen, k = posterior(model, rows), ~xp.isnan(rows), len(model.loadings)
    latent = xp.pad(found.latent - usual[:, None], ((0, 1), (0, 0)), constant_values=1)
    second = (
        latent.conj()[:, None] * latent + xp.pad(found.spread, ((0, 1), (0, 1), (0, 0)))
    ) * weights
    second = second.reshape(-1, len(rows))
    fitted = k - xp.sum(found.spread[xp.arange(k), xp.arange(k)].real, axis=0)
    misfit = xp.sum(squared(found.residuals), axis=1) + model.deviation**2 * fitted
    return _Sums(
        matmul(second, seen.astype(rows.dtype)).reshape(k + 1, k + 1, -1),
        xp.sum(second, axis=1).reshape(k + 1, k + 1),
        matmul(latent.conj() * weights, xp.where(seen, rows, 0)),
        xp.sum(weights * misfit),
        xp.sum(weights * found.log_density),
        xp.sum(weights * xp.abs(found.log_density)),
    )


def _principal_turn(loadings: Array) -> tuple[Array, Array]:
    """The eigenpairs of B Bᴴ, as constants."""
    if not len(loadings):
        return loadings[:, 0].real, loadings[:, :0]
    _, lengths, turn, _ = full_svd(adjoint(constant(loadings)))
    return lengths**2, turn


def improved(
    model: Gaussian, rows: Array, weights: Array, center: bool
) -> tuple[Gaussian, Array, Array]:
    """A step of EM. Also the likelihood before it, and the rounding error of that.

    Each column is regressed on z. Then z is moved back towards a mean of 0 and a covariance of I
    (Liu, Rubin and Wu, 1998), or the step would shrink with the noise. `weights` add up to 1.
    """
    # On the principal axes, large loadings do not round small ones away.
    (k, d), (lengths, turn) = model.loadings.shape, _principal_turn(model.loadings)
    model = model._replace(loadings=inner(turn, model.loadings))
    # Beside an outlier all other rows have almost one z, that of the table's origin.
    usual = -matmul(model.loadings.conj(), model.mean[:, None])[:, 0]
    usual = constant(usual / (lengths + model.deviation**2))
    point = rows, weights, jax.tree.map(lambda x: x[None], (model, usual))
    slab = max(CACHED_ENTRIES // max(d, k * k), 256) if on_cpu() else len(rows)
    sums = sum_over_slabs(_sums, point, len(rows), 0, slab)
    used = k + center
    inverse, _ = inverses(sums.by_column[:used, :used])
    solved = xp.pad(_times(sums.targets[:used], inverse.conj()), ((0, 1 - center), (0, 0)))
    loadings, centre = solved[:k], sums.overall[k:, :k] * center
    covariance = sums.overall[:k, :k] - centre.conj().T * centre
    # (3 + C)⁻¹ (1 + 3 C) lies between I and √C.
    identity = xp.eye(k, dtype=rows.dtype)
    factor = matmul(
        inverses((3 * identity + covariance)[..., None])[0][..., 0], identity + 3 * covariance
    )
    # To first order, this is its Cholesky form, which mixes no long loading into a shorter one.
    factor = 2 * triu(factor) - identity * factor
    cells = xp.sum(sums.by_column[k, k].real)
    deviation = xp.sqrt(sums.misfit * reciprocal(cells) + xp.finfo(cells.dtype).tiny)
    mean, loadings, axes = (
        solved[k] + matmul(centre, loadings)[0],
        matmul(factor, loadings),
        constant(model.loadings),
    )
    # A turn of z among its own axes changes no likelihood. Without it, the fixed point is unique.
    overlap = matmul(loadings, adjoint(axes))
    own = xp.abs(real_diagonal(constant(overlap)))
    spin = (overlap - adjoint(overlap)) * reciprocal(own + own[:, None])
    new = Gaussian(matmul(turn, loadings - matmul(spin, loadings)), mean, deviation)
    return new, sums.likelihood, 8 * epsilon(rows.dtype) * (sums.size + cells)
