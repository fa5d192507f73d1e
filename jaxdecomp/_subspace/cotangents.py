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

from jaxdecomp._linalg.products import adjoint, inner, matmul, reduce_columns, skew_part, squared
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._rounding import Sides
from jaxdecomp._subspace.clusters import Clusters

# The estimated relative error from which a derivative is NaN. The true one may be twice that.
MAX_ERROR = 0.025
# A loss has a derivative at a tie if |λ f′ / f| is below the first of these, or if G is nowhere
# more than the second times its diagonal.
_STEEPEST = 200
_LOPSIDED = 50


class _Reading(NamedTuple):
    s: Array
    size: Array  # of each entry: the norm of the terms of Sᵢⱼ and Sⱼᵢ
    rounding: Array  # the error of S − Sᴴ from its own sums
    noise: Array  # the same, allowing for cancellation in the user's sums and for f's argument
    columns: Array  # the largest size in each


def _regress(x: Array, y: Array, weights: Array, x_noise: ArrayLike) -> tuple[Array, Array, Array]:
    """The weighted least-squares line through each column: its slope, misfit, and spread in x."""
    total, *sums = reduce_columns([weights * z for z in (1, x, y, x * x, x * y)])
    mean_x, mean_y = (z * reciprocal(total) for z in sums[:2])
    spread = sums[2] - mean_x * sums[0] + jnp.square(x_noise)
    slope = (sums[3] - mean_x * sums[1]) * reciprocal(spread)
    residuals = y - mean_y[..., None, :] - slope[..., None, :] * (x - mean_x[..., None, :])
    return slope, jnp.sum(weights * residuals**2, axis=-2), spread


def _rates(clusters: Clusters, reading: _Reading, d_values: Array) -> tuple[Array, Array, Array]:
    """Two estimates of f′ / f at each value, their errors, and how many values back each.

    The first is the slope of λ̄ᵢ against Gᵢᵢ f(λⱼ), which needs no gap. The second is that of
    f(λᵢ) / f(λⱼ) = S̄ⱼᵢ / Sᵢⱼ against λᵢ, which needs nothing of G's diagonal.
    """
    (s, _, rounding, noise, columns), eps = reading, epsilon(d_values.dtype)
    distances, heights = jnp.abs(clusters.gaps), jnp.diagonal(s).real / 2
    falls = (2 * skew_part(s) * reciprocal(s)).real
    ratios = jnp.where(jnp.abs(skew_part(s)) > 4 * noise, (adjoint(s) * reciprocal(s)).real, 1)

    # If S is G f(Λ) for a Hermitian G, then so is S², with the same ratios. Otherwise the loss has
    # several functions: the lines are then guesses, and through a few points they prove nothing.
    square, lengths = matmul(s, s), len(s) * columns[:, None] * columns
    nearest, mismatch, allowed = reduce_columns(
        maxima=(
            jnp.where(jnp.eye(len(s), dtype=bool), -clusters.norm, -distances),
            jnp.abs(s * adjoint(square) - adjoint(s) * square),
            100 * eps * (jnp.abs(s) + jnp.abs(s.T)) * lengths,
        )
    )
    is_several = mismatch > allowed
    nearest = eps * jnp.abs(clusters.values) + eps**2 * clusters.null - nearest
    near = (clusters.together | (distances <= 16 * nearest)) & (ratios != 0)
    pooled = clusters.together & (jnp.abs(s) > rounding) & ~is_several
    used, units = jnp.stack([near, pooled]), jnp.stack([power_of_two(columns), nearest])
    x = jnp.stack([heights[:, None] / ratios - heights, clusters.gaps]) / units[:, None]
    y = jnp.stack([d_values[:, None] - d_values, falls])
    weights = jnp.stack([nearest / (nearest + distances), jnp.abs(s) / (2 * rounding)]) ** 2
    x_noise = jnp.stack([eps * heights, 0 * heights]) / units
    x, y, used_weights = (jnp.where(used, z, 0) for z in (x, y, weights))
    slopes, misfits, spreads = _regress(x, y, used_weights, x_noise)

    # A misfit beyond the noise is not averaged down, since it may be another function's doing.
    count, pooled_count, level = reduce_columns(
        (near, pooled), [near * weights[0] * jnp.abs(d_values)[:, None]]
    )
    drift = (eps + 3 * nearest / clusters.norm) * level
    variances = jnp.stack([misfits[0] + drift**2, jnp.maximum(misfits[1] - pooled_count, 0) + 1])
    errors = jnp.where(spreads > 0, jnp.sqrt(variances / spreads), jnp.inf)
    errors += jnp.where(is_several, jnp.where(count < 6, 100 * jnp.abs(slopes), 5 * errors), 0)
    # Lines through other values bear the first one out if they have its slope.
    rates = slopes / units
    (alike,) = reduce_columns([jnp.abs(rates[0] - rates[0, :, None]) < jnp.abs(rates[0]) / 1000])
    support = jnp.where(is_several, 0, jnp.maximum(count, alike))
    return rates, errors / units, jnp.stack([support, 0 * support])


def _either(x: Array) -> Array:
    """For each pair of values, the larger `x`."""
    return jnp.maximum(x, x[:, None])


def values_cotangent(clusters: Clusters, d_values: Array) -> tuple[Array, Array]:
    """For a loss Σ h(λ): h′ at the values before they moved, and h″ in each cluster."""
    if len(d_values) == 1:  # no cluster, so h″ is never used
        return d_values, jnp.full_like(d_values, jnp.nan)
    changes, tied = d_values[:, None] - d_values, clusters.tied
    total, count, members, high, low = reduce_columns(
        (tied * changes, tied, clusters.together),
        [clusters.together * x for x in (changes, -changes)],
    )
    size = jnp.abs(d_values) + high + low
    bends, misfit, spread = _regress(-clusters.gaps, changes, clusters.together * 1.0, 0.0)
    # Where h′ is a line through three or more values, as at a minimum of h, follow it back.
    is_line = (members > 2) & (misfit <= 1e-6 * spread * bends**2)
    # h′ is the same all over a tie, so where it hardly varies, the mean undoes the moves too.
    mean = jnp.where(3 * (high + low) <= size, total / count, 0)
    slopes = d_values + jnp.where(is_line, -bends * clusters.moves, mean)
    doubt = 20 * epsilon(size.dtype) * size
    is_known = doubt <= jnp.sqrt(spread) * jnp.maximum(jnp.abs(bends), size / clusters.norm)
    return slopes, jnp.where(is_known, bends, jnp.nan)


def _hermitian_entries(
    clusters: Clusters, reading: _Reading, d_values: Array
) -> tuple[Array, Array, Array]:
    """The best estimate of each, its error, and whether the loss is rough there."""
    (s, size, rounding, noise, columns), eps = reading, epsilon(d_values.dtype)
    skew, gaps, values = skew_part(s), clusters.gaps, jnp.abs(clusters.values)
    distances, quotient, together = jnp.abs(gaps), skew * reciprocal(gaps), clusters.together
    high, low, is_read, has_zero = clusters.maxima(d_values, -d_values, columns, d_values == 0)
    slopes = jnp.maximum(high, low)

    # Rounding hits f's argument too. At zero, f may see no gap at all, as log(1 + λ) does not.
    argument = eps / 4 * _either(values) * jnp.abs(quotient)
    blurred = reading._replace(rounding=rounding + argument)
    rates, doubts, support = _rates(clusters, blurred, d_values)
    noise += argument
    band = noise + together * (eps / 2 * jnp.max(jnp.maximum(size, jnp.abs(s))))
    is_blind = (gaps == 0) | ((clusters.null > 0) & together & (jnp.abs(skew) <= noise))
    unseen = jnp.where(is_blind, jnp.where(is_read > 0, slopes, (1 - has_zero) * (high + low)), 0)

    # An inference stands if it agrees with the quotients: entry by entry, and over the cluster.
    inferred = s * rates[:, None] / 2
    errors = (jnp.abs(s) + rounding) * doubts[:, None] / 2 + rounding * jnp.abs(rates[:, None])
    errors += jnp.abs(inferred) * distances / clusters.norm
    misfits = jnp.abs(inferred * gaps - skew) * reciprocal(band + errors * distances)
    # A loss on single vectors is rough: it does not see the moves, and at a tie has no derivative.
    smooth = jnp.minimum(_STEEPEST * distances / _either(values), 0.05) * size
    is_rough = jnp.abs(skew) > smooth + _LOPSIDED * distances * _either(slopes) + 4 * band
    is_explained = jnp.abs(inferred[0] - quotient) < jnp.abs(quotient) / 2
    is_rough &= ~(is_explained | is_explained.T) & ~jnp.eye(len(s), dtype=bool)
    total, count, has_rough = reduce_columns(
        [jnp.where(together, misfits**2, 0), together], [is_rough & together]
    )
    # A line fits a few values by chance, so through so few it must agree more closely. But values
    # outside the cluster would have shown a second function.
    support = jnp.where(count < len(s), support**2, support)
    agrees = total < jnp.minimum(count * jnp.maximum(count, support) / 4, 2 * count + 25)
    errors = jnp.where((misfits < 16) & agrees[:, None], errors, jnp.inf)
    is_rough |= together & (_either(has_rough[0]) > 0)

    best, least = quotient, noise / jnp.maximum(distances, eps * values) + unseen
    for value, error in zip(inferred, errors, strict=True):
        best, least = jnp.where(error < least, value, best), jnp.fmin(error, least)
    best = jnp.where(
        least == least.T,
        (best + adjoint(best)) / 2,
        jnp.where(least < least.T, best, adjoint(best)),
    )
    true_gaps = gaps - (clusters.moves - clusters.moves[:, None])
    best = jnp.where(is_rough, skew * reciprocal(true_gaps, ~clusters.tied), best)
    return best, jnp.where(is_rough, 0, jnp.minimum(least, least.T)), is_rough


def pairs_cotangent(
    clusters: Clusters, vectors: Sides, d_values: Array, d_turns: Sides, d_vectors: Sides
) -> tuple[Array, Array]:
    """The gradient, and 1 / σ for each null σ at which f vanishes. `d_turns` is Qᴴ V̄."""
    k, dtype, eps = len(d_values), vectors[0].dtype, epsilon(d_values.dtype)
    scales = sum((jnp.max(jnp.abs(x), axis=0) for x in d_vectors), jnp.zeros_like(d_values))
    unit, scales = power_of_two(jnp.max(scales + jnp.abs(d_values))), power_of_two(scales)
    d_values, eye, mixing = d_values / unit, jnp.eye(k, dtype=bool), clusters.mixing(dtype)
    parts = [(x + matmul(mixing.T, x)) / unit for x in d_turns]
    terms = (
        inner(squared(v), squared(x / scales)) for v, x in zip(vectors, d_vectors, strict=True)
    )
    sizes = [x + x.T for x in (jnp.sqrt(x / 2) * (scales / unit) for x in terms)]
    s, size = (functools.reduce(jnp.add, x) for x in (parts, sizes))
    size /= len(parts) ** 0.5
    columns, rounding = (
        jnp.max(size, axis=0),
        eps / 4 * min(len(vectors[0]), 1000) ** (1 / 3) * size,
    )
    noise = rounding + jnp.minimum(eps / 16 * _either(columns), eps**0.5 * size)
    core, errors, is_rough = _hermitian_entries(
        clusters, _Reading(s, size, rounding, noise, columns), d_values
    )
    core, lifts = jnp.where(eye, d_values, core), jnp.zeros_like(d_values)

    if len(parts) == 2:
        # The two sides' skew parts add up to core · gap, which corrects the noisier of them. Their
        # difference turns the sides apart. Dividing it by null values is safe only if f(0) = 0.
        values, null = jnp.abs(clusters.values), clusters.null > 0
        right, left = (jnp.where(is_rough, 0.5, x * reciprocal(sizes[0] + sizes[1])) for x in sizes)
        apart = 2 * (right * skew_part(parts[1]) - left * skew_part(parts[0]))
        apart, sums = apart + (left - right) * core * clusters.gaps, values + values[:, None]
        steepest = 1000 * jnp.max(jnp.abs(core) * clusters.together)
        jumps = null & null[:, None] & (is_rough | (jnp.abs(apart) > 4 * noise + steepest * sums))
        core += jnp.where(jumps, 0, apart / sums)
        errors += jnp.where(jumps, 0, eps * jnp.minimum(*sizes) / sums)
        lifts = reciprocal(values, null & (jnp.diagonal(size) <= steepest * values))

    # The dropped vectors add about their share of V̄, over the norm. A gradient that vanishes, as at
    # a minimum or at the zero matrix, is not refused for a trace of noise.
    squares = (squared(x).reshape(-1, 1) for x in (jnp.where(eye, 0, errors), core, size))
    error, length, total = (jnp.sqrt(x[0]) for x in reduce_columns(list(squares)))
    length += ((min(map(len, vectors)) / k - 1) ** 0.5 / 2 + 0.003) * total / clusters.norm
    return core * jnp.where(error < MAX_ERROR * length + eps**2.2 / unit, unit, jnp.nan), lifts
