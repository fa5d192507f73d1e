"""The gradient in the core, where values are too close for a difference quotient.

With S = Vᴴ V̄, summed over the sides, that gradient is λ̄ on the diagonal, and beside it

    (S − Sᴴ)ᵢⱼ / 2 (λⱼ − λᵢ),

which holds for any loss, but cancels. For a loss on V f(Λ) Vᴴ plus one on the values,

    Sᵢⱼ = 2 Gᵢⱼ f(λⱼ)        λ̄ⱼ = Gⱼⱼ f′(λⱼ) + h′(λⱼ),

and the entry is Sᵢⱼ f′ / 2f. Two regressions over the nearest values estimate f′ / f. Each entry
takes the estimate with the least error, and if those errors are too large, the gradient is NaN.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._jax.control import select
from jaxdecomp._kernels.products import (
    adjoint,
    column_maxima,
    column_norms,
    column_sums,
    hermitian_part,
    inner,
    matmul,
    real_diagonal,
    skew_part,
    squared,
)
from jaxdecomp._kernels.scaling import column_scales, epsilon, power_of_two, reciprocal
from jaxdecomp._rounding import Sides
from jaxdecomp._subspace.clusters import Clusters

# The estimated relative error from which a derivative is NaN. The true one may be twice that.
MAX_ERROR = 0.025
# A loss has a derivative at a tie if |λ f′ / f| is below the first of these, or if G is nowhere
# more than the second times its diagonal.
_STEEPEST = 200
_LOPSIDED = 50


class _Estimate(NamedTuple):
    value: Array
    error: Array

    def or_better(self, other: "_Estimate") -> "_Estimate":
        return select(other.error < self.error, other, self)


def _regress(
    x: Array, y: Array, weights: Array, noises: tuple[ArrayLike, ArrayLike], expected: ArrayLike
) -> _Estimate:
    """The slope of the weighted least-squares line through each column, given the noise of x and y.

    A misfit beyond the `expected` one is not averaged down, since it may be another loss's doing.
    """
    shares = weights * reciprocal(column_sums(weights))
    unit = power_of_two(column_sums(jnp.abs(x) * shares) + noises[0])
    x, y = (z - column_sums(shares * z) for z in (x / unit, y))
    spread = column_sums(weights * x * x) + (noises[0] / unit) ** 2
    slope = column_sums(weights * x * y) * reciprocal(spread)
    misfit = jnp.maximum(column_sums(weights * (y - slope * x) ** 2) - expected, 0) + noises[1] ** 2
    return _Estimate(slope / unit, jnp.where(spread > 0, jnp.sqrt(misfit / spread) / unit, jnp.inf))


def _rate_from_diagonal(
    clusters: Clusters, s: Array, d_values: Array, ratios: Array, is_several: Array
) -> _Estimate:
    """f′ / f as the slope of λ̄ᵢ against Gᵢᵢ f(λⱼ), given the `ratios` f(λᵢ) / f(λⱼ)."""
    distances, eps, heights = jnp.abs(clusters.gaps), epsilon(s.dtype), real_diagonal(s) / 2
    nearest = -column_maxima(jnp.where(jnp.eye(len(s), dtype=bool), -clusters.norm, -distances))
    nearest += eps * jnp.abs(clusters.values) + eps**2 * clusters.null
    used = (clusters.together | (distances <= 16 * nearest)) & (ratios != 0)
    weights = jnp.where(used, (nearest / (nearest + distances)) ** 2, 0)
    x = jnp.where(used, heights[:, None] / ratios - heights, 0)
    drift = (eps + 3 * nearest / clusters.norm) * column_maxima(
        weights * jnp.abs(d_values)[:, None]
    )
    rate = _regress(x, d_values[:, None] - d_values, weights, (eps * jnp.abs(heights), drift), 0)
    # For such a loss the line is a guess, and through a few points it proves nothing.
    doubt = jnp.where(column_sums(used * 1) < 6, 100 * jnp.abs(rate.value), 5 * rate.error)
    return _Estimate(rate.value, rate.error + jnp.where(is_several, doubt, 0))


def _rate_from_quotients(
    clusters: Clusters, s: Array, noise: Array, is_several: Array
) -> _Estimate:
    """f′ / f as the slope of f(λᵢ) / f(λⱼ) against λᵢ, over a whole cluster."""
    used = clusters.together & (jnp.abs(s) > noise) & ~is_several
    weights = jnp.where(used, (jnp.abs(s) / (2 * noise)) ** 2, 0)
    falls = jnp.where(used, (2 * skew_part(s) / s).real, 0)
    return _regress(clusters.gaps, falls, weights, (0, 1), column_sums(used * 1.0))


def _has_several_functions(s: Array) -> Array:
    """If S is G f(Λ) for a Hermitian G, then so is S², and Sᵢⱼ / S̄ⱼᵢ is the same in both."""
    s = s / power_of_two(jnp.max(jnp.abs(s))).astype(s.dtype)
    square, lengths = matmul(s, s), column_norms(s.T)[:, None] * column_norms(s)
    mismatch = column_norms(s * adjoint(square) - adjoint(s) * square)
    return mismatch > 100 * epsilon(s.dtype) * column_norms(
        jnp.abs(s) * lengths.T + jnp.abs(s.T) * lengths
    )


def _term_sizes(vectors: Array, d_vectors: Array) -> Array:
    """For each entry of Vᴴ V̄, the norm of its terms, to which its rounding is proportional."""
    unit = column_scales(d_vectors)
    return jnp.sqrt(inner(squared(vectors), squared(d_vectors / unit))) * unit.real


def _either(x: Array) -> Array:
    """For each pair of values, the larger `x`."""
    return jnp.maximum(x, x[:, None])


def _frobenius(x: Array) -> Array:
    unit = power_of_two(jnp.max(jnp.abs(x)))
    return unit * jnp.sqrt(jnp.sum((jnp.abs(x) / unit) ** 2))


def values_cotangent(clusters: Clusters, d_values: Array) -> tuple[Array, Array]:
    """For a loss Σ h(λ): h′ at the values before they moved, and h″ in each cluster."""
    slopes, changes = clusters.largest(jnp.abs(d_values)), d_values[:, None] - d_values
    # h′ is the same all over a tie, so where it hardly varies, the mean undoes the moves.
    mean = d_values + column_sums(clusters.tied * changes) / column_sums(clusters.tied * 1.0)
    unit, noises = power_of_two(slopes), (0, epsilon(slopes.dtype))
    bend = _regress(-clusters.gaps, changes / unit, clusters.together * 1.0, noises, jnp.inf)
    is_known = (20 * bend.error <= jnp.maximum(jnp.abs(bend.value), 1 / clusters.norm)) | (
        slopes == 0
    )
    is_even = 2 * clusters.spread(d_values) <= slopes
    return jnp.where(is_even, mean, d_values), jnp.where(is_known, bend.value * unit, jnp.nan)


def pairs_cotangent(
    clusters: Clusters, vectors: Sides, d_values: Array, d_turns: Sides, d_vectors: Sides
) -> tuple[Array, Array]:
    """The gradient, and 1 / σ for each null σ at which f vanishes. `d_turns` is Qᴴ V̄."""
    unit, dtype = power_of_two(column_maxima(jnp.abs(d_values))), vectors[0].dtype
    parts = [(x + matmul(clusters.mixing(dtype).T, x)) / unit.astype(dtype) for x in d_turns]
    sizes = [_term_sizes(*side) / unit for side in zip(vectors, d_vectors, strict=True)]
    sizes = [jnp.hypot(x, x.T) for x in sizes]
    s, size, d_values = sum(parts), functools.reduce(jnp.hypot, sizes), d_values / unit
    skew, gaps, values = skew_part(s), clusters.gaps, jnp.abs(clusters.values)
    distances, slopes, null = jnp.abs(gaps), clusters.largest(jnp.abs(d_values)), clusters.null > 0
    k, eps, eye = len(s), epsilon(dtype), jnp.eye(len(s), dtype=bool)

    # Rounding hits the sums in S, the more the longer they are, and the argument of f. At zero, f
    # may round that to a far larger number, as log(1 + λ) does, and see no gap at all.
    quotient, columns = skew * reciprocal(gaps).astype(dtype), column_maxima(size)
    rounding = eps / 4 * min(len(vectors[0]), 1000) ** (1 / 3) * size
    least_noise = rounding + eps / 4 * _either(values) * jnp.abs(quotient)
    # An entry may also have cancelled in the user's own sums, and keep the noise of a larger one.
    noise = least_noise + jnp.minimum(eps / 16 * _either(columns), eps**0.5 * size)
    band = noise + jnp.where(clusters.together, eps * _frobenius(size) / k, 0)
    is_blind = (gaps == 0) | (null & clusters.together & (jnp.abs(skew) <= noise))
    unread = jnp.where(clusters.largest(d_values == 0), 0, clusters.spread(d_values))
    unseen = jnp.where(is_blind, jnp.where(clusters.largest(columns) > 0, slopes, unread), 0)
    best = _Estimate(quotient, noise / jnp.maximum(distances, eps * values) + unseen)

    def inferred(rate: _Estimate) -> _Estimate:
        value = s * (rate.value / 2).astype(dtype)
        error = (jnp.abs(s) + rounding) * rate.error / 2 + rounding * jnp.abs(rate.value)
        error += jnp.abs(value) * distances / clusters.norm
        misfit = jnp.abs(value * gaps.astype(dtype) - skew) * reciprocal(band + error * distances)
        excess = column_sums(jnp.where(clusters.together, misfit**2 - 2, 0))
        return _Estimate(value, jnp.where((misfit < 16) & (excess < 25), error, jnp.inf))

    ratios = jnp.where(
        jnp.abs(skew) > 4 * (noise - least_noise + rounding), (adjoint(s) * reciprocal(s)).real, 1
    )
    is_several = _has_several_functions(s)
    by_diagonal = inferred(_rate_from_diagonal(clusters, s, d_values, ratios, is_several))
    best = best.or_better(by_diagonal).or_better(
        inferred(_rate_from_quotients(clusters, s, least_noise, is_several))
    )
    best = best.or_better(_Estimate(adjoint(best.value), best.error.T))

    # A loss on single vectors does not see the moves. At a tie it has no derivative.
    smooth = jnp.minimum(_STEEPEST * distances / _either(values), 0.05) * size
    is_rough = jnp.abs(skew) > smooth + _LOPSIDED * distances * _either(slopes) + 4 * band
    is_explained = jnp.abs(by_diagonal.value - quotient) < jnp.abs(quotient) / 2
    is_rough &= ~(is_explained | is_explained.T | eye)
    is_rough |= clusters.together & _either(column_maxima(is_rough & clusters.together))
    true_gaps = gaps - (clusters.moves - clusters.moves[:, None])
    core = jnp.where(
        is_rough, skew * reciprocal(true_gaps, ~clusters.tied).astype(dtype), best.value
    )
    core, errors = hermitian_part(jnp.where(eye, 0, core)), jnp.where(is_rough | eye, 0, best.error)

    lifts = jnp.zeros_like(values)
    if len(parts) == 2:
        # The two sides' skew parts add up to core · gap, which corrects the noisier of them. Their
        # difference turns the sides apart. Dividing it by null values is safe only if f(0) = 0.
        right, left = (jnp.where(is_rough, 0.5, x * reciprocal(sum(sizes))) for x in sizes)
        apart = 2 * (right * skew_part(parts[1]) - left * skew_part(parts[0]))
        apart, sums = apart + (left - right) * core * gaps, values + values[:, None]
        steepest = 1000 * jnp.max(slopes + jnp.abs(core) * clusters.together)
        jumps = null & null[:, None] & (is_rough | (jnp.abs(apart) > 4 * noise + steepest * sums))
        core += jnp.where(jumps, 0, apart / sums)
        errors += jnp.where(jumps | eye, 0, eps * jnp.minimum(*sizes) / sums)
        lifts = reciprocal(values, null & (real_diagonal(size) <= steepest * values))

    # The dropped vectors add about their share of V̄, over the norm. A gradient that vanishes, as at
    # a minimum or at the zero matrix, is not refused for a trace of noise.
    core += jnp.diag(d_values).astype(dtype)
    dropped = (len(min(vectors, key=len)) / k - 1) ** 0.5 / 2
    whole = _frobenius(core) + (dropped + 0.003) * _frobenius(size) / clusters.norm
    is_known = _frobenius(errors) <= MAX_ERROR * whole + eps**2.2 / unit
    return core * jnp.where(is_known, unit, jnp.nan).astype(dtype), lifts
