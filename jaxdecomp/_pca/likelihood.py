"""Probabilistic PCA on the cells that were seen (Tipping and Bishop, 1999).

A row is z B + mean + noise, where z has k independent entries of variance 1. Holes are NaN.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import batch_max
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.graded import graded_eigh
from jaxdecomp._linalg.products import adjoint, column_sums, inner, matmul, real_diagonal, squared
from jaxdecomp._linalg.scaling import epsilon, reciprocal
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
    (k, d), seen = model.loadings.shape, ~jnp.isnan(rows)
    loadings, centred = (
        model.loadings / model.deviation,
        jnp.where(seen, rows, model.mean) - model.mean,
    )
    pairs = (loadings[:, None] * loadings.conj()).reshape(k * k, d)
    precision = matmul(pairs, seen.T.astype(rows.dtype)).reshape(k, k, len(rows))
    spread, log_determinant = inverses(precision + jnp.eye(k, dtype=rows.dtype)[..., None])

    def corrected(latent: Array, residuals: Array) -> tuple[Array, Array]:
        latent += _times(matmul(residuals, loadings.T.conj() / model.deviation).T - latent, spread)
        return latent, jnp.where(seen, centred - matmul(latent.T, model.loadings), 0)

    # A second pass mends what rounding large loadings did to the small.
    first = corrected(jnp.zeros((k, len(rows)), rows.dtype), centred)
    steep = batch_max(jnp.any(jnp.abs(lax.stop_gradient(loadings)) > _STEEP))
    latent, residuals = lax.cond(steep, corrected, lambda *same: same, *first)
    count = jnp.sum(seen, axis=1, dtype=model.deviation.dtype)
    distance = jnp.sum(squared(residuals / model.deviation), axis=1) + jnp.sum(
        squared(latent), axis=0
    )
    log_determinant += 2 * count * jnp.log(model.deviation)
    return Posterior(
        latent,
        spread,
        residuals,
        log_density(count, log_determinant, distance, jnp.iscomplexobj(rows)),
    )


class _Sums(NamedTuple):
    """Weighted, over the rows, with z̃ = (z, 1)."""

    by_column: Array  # (k + 1, k + 1, d): E z̃ᴴ z̃, where that column was seen
    overall: Array  # the same, for all rows
    targets: Array  # (k + 1, d): z̃ᴴ times the cells
    misfit: Array  # the expected sum of the squared noise
    likelihood: Array
    size: Array  # of its terms


def _sums(point: tuple[Array, Array, Gaussian]) -> _Sums:
    rows, weights, model = point[0], point[1][:, 0], jax.tree.map(lambda x: x[0], point[2])
    found, seen, k = posterior(model, rows), ~jnp.isnan(rows), len(model.loadings)
    latent = jnp.pad(found.latent, ((0, 1), (0, 0)), constant_values=1)
    second = (
        latent.conj()[:, None] * latent + jnp.pad(found.spread, ((0, 1), (0, 1), (0, 0)))
    ) * weights
    second = second.reshape(-1, len(rows))
    fitted = k - jnp.sum(found.spread[jnp.arange(k), jnp.arange(k)].real, axis=0)
    misfit = jnp.sum(squared(found.residuals), axis=1) + model.deviation**2 * fitted
    return _Sums(
        matmul(second, seen.astype(rows.dtype)).reshape(k + 1, k + 1, -1),
        jnp.sum(second, axis=1).reshape(k + 1, k + 1),
        matmul(latent.conj() * weights, jnp.where(seen, rows, 0)),
        jnp.sum(weights * misfit),
        jnp.sum(weights * found.log_density),
        jnp.sum(weights * jnp.abs(found.log_density)),
    )


def _principal_turn(loadings: Array) -> tuple[Array, Array]:
    """The eigenpairs of B Bᴴ, as constants."""
    gram = lax.stop_gradient(matmul(loadings, adjoint(loadings)))
    return graded_eigh(gram) if len(gram) else (real_diagonal(gram), gram)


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
    point = rows, weights, jax.tree.map(lambda x: x[None], model)
    slab = max(CACHED_ENTRIES // max(d, k * k), 256) if on_cpu() else len(rows)
    sums = sum_over_slabs(_sums, point, len(rows), 0, slab)
    used = k + center
    inverse, _ = inverses(sums.by_column[:used, :used])
    solved = jnp.pad(_times(sums.targets[:used], inverse.conj()), ((0, 1 - center), (0, 0)))
    loadings, centre = solved[:k], sums.overall[k:, :k] * center
    covariance = sums.overall[:k, :k] - centre.conj().T * centre
    # (3 + C)⁻¹ (1 + 3 C) lies between I and √C.
    identity = jnp.eye(k, dtype=rows.dtype)
    factor = matmul(
        inverses((3 * identity + covariance)[..., None])[0][..., 0], identity + 3 * covariance
    )
    cells = jnp.sum(sums.by_column[k, k].real)
    deviation = jnp.sqrt(sums.misfit * reciprocal(cells) + jnp.finfo(cells.dtype).tiny)
    mean, loadings, axes = (
        solved[k] + matmul(centre, loadings)[0],
        matmul(factor, loadings),
        lax.stop_gradient(model.loadings),
    )
    # A turn of z among its own axes changes no likelihood. Without it, the fixed point is unique.
    overlap, lengths = matmul(loadings, adjoint(axes)), jnp.abs(lengths)
    spin = (overlap - adjoint(overlap)) * reciprocal(lengths + lengths[:, None])
    new = Gaussian(matmul(turn, loadings - matmul(spin, axes)), mean, deviation)
    return new, sums.likelihood, 8 * epsilon(rows.dtype) * (sums.size + cells)
