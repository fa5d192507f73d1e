"""Runs of tied values, and the derivatives of losses written from their single pairs.

The derivative of (V * f(w)) @ Vᴴ holds (f(wᵢ) − f(wⱼ)) / (wᵢ − wⱼ). The numerator reaches us in the
cotangent of V, and at a tie it is zero: no rule could tell f′ from it. So while a run is being
differentiated its values are moved a little apart, and the rule divides by those same gaps.

In reverse mode the cotangent S of the rotation shows what kind of loss it is. For a matrix function
Sᵢⱼ = Gᵢⱼ f(wⱼ) with a Hermitian G, and the cotangent of wⱼ is Gⱼⱼ f′(wⱼ). For a loss on the span,
S is Hermitian but for rounding. A loss on one vector fits neither, and has no derivative there.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._kernels.products import adjoint, column_maxima, column_norms, column_sums
from jaxdecomp._kernels.products import real_diagonal as diagonal
from jaxdecomp._kernels.scaling import epsilon, reciprocal
from jaxdecomp._rounding import CROWDED, NULL, SPREAD_STEP, SPREAD_WIDTH, TIED, Sides, near_width

# A loss counts as smooth if |w f′ / f| is below the first, or if G is nowhere more than the second
# times its diagonal.
_STEEPEST = 200
_LOPSIDED = 50
# The share by which cotangents may miss the form of a matrix function.
_MISFIT = 0.05


class Resolution(NamedTuple):
    """How well a solver's values are known, and where they lie."""

    errors: Array
    side: Array  # +1 where the values fall from one to the next, and −1 where they rise
    following: Array  # the first dropped value, or NaN


def has_near_ties(values: Array, errors: Array) -> Array:
    """Whether a gap, or a value, is small enough for anything in this module to matter."""
    near = jnp.abs(jnp.diff(values)) <= near_width(jnp.maximum(errors[1:], errors[:-1]))
    return column_maxima(jnp.append(near, False) | (jnp.abs(values) <= CROWDED * errors))


class Runs(NamedTuple):
    values: Array
    moved: Array
    tied: Array  # (k, k): whether a chain of gaps that rounding could close joins two values
    together: Array  # (k, k): whether two values lie in one run
    null: Array  # whether the value's run reaches zero
    centre: Array  # of the value's run; 0 for a null run

    @classmethod
    def find(cls, values: Array, resolution: Resolution, spread: bool) -> "Runs":
        errors, index = resolution.errors, jnp.arange(len(values))
        eps, before = epsilon(values.dtype), index[:, None] < index

        def chained(width: float) -> Array:
            linked = jnp.abs(jnp.diff(values)) <= width * jnp.maximum(errors[1:], errors[:-1])
            chain = column_sums((before & ~jnp.append(linked, True)[:, None]).astype(jnp.int32))
            return chain[:, None] == chain

        if not spread:
            return cls(values, values, chained(TIED), index[:, None] == index, index < 0, values)
        together = chained(CROWDED)

        def total(x: Array) -> Array:
            return column_sums(jnp.where(together, x, 0).astype(values.dtype))

        count, rank = total(jnp.ones(())), total(before)
        null = _run_maximum(together, jnp.abs(values) <= NULL * errors)
        least = float(jnp.finfo(values.dtype).tiny) ** 0.5
        size = jnp.maximum(_run_maximum(together, jnp.abs(values)), least)
        size = jnp.where(null, size, jnp.abs(values))
        # Rounding costs the quotient eps / step. Moving costs the quotients with other values
        # count · step / distance. The step balances the two.
        to_cut = jnp.abs(values - resolution.following)
        distance = -column_maxima(-jnp.where(together, size, jnp.abs(values - values[:, None])))
        distance = jnp.where(to_cut > CROWDED * errors, jnp.minimum(distance, to_cut), distance)
        nearest = -_run_maximum(together, -distance * reciprocal(size))
        step = jnp.minimum(
            SPREAD_STEP, jnp.minimum(SPREAD_WIDTH / count, 2 * (nearest / count) ** 0.5)
        )
        step = jnp.maximum(step * eps**0.5, 2 * eps) * size

        # None stays at the centre, where f may have a root. Values at zero move up, so that they
        # keep a square root, and by next to nothing, so that they pass no threshold.
        place = resolution.side * ((count - 1) / 2 - rank)
        place = jnp.where((place == 0) & (count > 1), 0.25, place)
        place = jnp.where(null, place + (count + 1) / 2, place)
        centre = jnp.where(null, 0, values + total(values[:, None] - values) / count)
        return cls(values, values + place * step, chained(TIED), together, null, centre)


def _run_maximum(together: Array, x: Array) -> Array:
    return column_maxima(jnp.where(together, x[:, None], x))


def _larger(x: Array) -> Array:
    return jnp.maximum(x, x[:, None])


class Reading(NamedTuple):
    """What the cotangents say of a loss."""

    smooth: Array  # (k, k): the two values are read as by a matrix function
    rounded: Array  # (k, k): the rotation's cotangent is rounding error, or is replaced
    vanishes: Array  # for each value: f(0) = 0, so dividing by a null value is safe
    inferred: Array  # for each value: f′ / f in a null run, where the values barely move


def read_cotangents(runs: Runs, of_values: Array, of_spins: Sides) -> Reading:
    eps, k = epsilon(of_values.dtype), len(of_values)
    pairs = runs.together & ~jnp.eye(k, dtype=bool)

    def largest(x: Array, where: Array = pairs) -> Array:
        return _run_maximum(runs.together, column_maxima(jnp.where(where, jnp.abs(x), 0)))

    def is_linear(s: Array, mirrored: Array) -> Array:
        """Whether S has the form that f(w) = w − centre gives."""
        offset = runs.moved - runs.centre
        weighted = s * (offset * reciprocal(largest(offset, runs.together)))[:, None]
        other = mirrored * (offset * reciprocal(largest(offset, runs.together)))[:, None]
        return largest(weighted - adjoint(other)) < _MISFIT * largest(weighted)

    s = sum(of_spins[1:], of_spins[0])
    turning, slopes = s - adjoint(s), _run_maximum(runs.together, jnp.abs(of_values))
    gaps = jnp.abs(runs.moved - runs.moved[:, None])
    change = jnp.minimum(_STEEPEST * gaps * reciprocal(jnp.abs(runs.moved)), _MISFIT)
    limit = change * largest(s) + _LOPSIDED * gaps * slopes
    smooth = (largest(jnp.abs(turning) > limit) == 0) | is_linear(s, s)

    typical = _larger(sum(map(column_norms, of_spins)) / k**0.5)
    # Between runs, each pair is judged alone. Moved values that meet there say nothing.
    gentle = jnp.abs(turning) <= change * typical + _LOPSIDED * gaps * _larger(slopes)
    gentle &= (gaps > eps * jnp.abs(runs.moved)) & ~_larger(runs.null) & ~runs.tied

    # Where the loss ignores the values, a small turn cannot be a slope, so more of it is rounding.
    rounded = jnp.abs(turning) <= jnp.where(_larger(slopes) == 0, 16, 4) * eps * typical
    # Outside runs, keep even that where the values' cotangents show a slope that could explain it.
    rise = gaps * _larger(jnp.abs(of_values))
    rounded &= pairs | (8 * rise <= eps * typical)

    own = largest(jnp.abs(of_spins[0]) + jnp.abs(of_spins[-1]), jnp.bool_(True))
    vanishes = own <= 4 * k * _LOPSIDED * largest(runs.moved, runs.together) * slopes
    vanishes |= is_linear(of_spins[0], of_spins[-1])

    # The diagonals are Gⱼⱼ f′ and 2 Gⱼⱼ f. A ratio that holds along the whole run is f′ / f.
    heights = diagonal(s)
    weights = jnp.where(runs.together, heights * reciprocal(largest(heights, runs.together)), 0)
    ratio = jnp.sum(weights * of_values, axis=1) * reciprocal(jnp.sum(weights * heights, axis=1))
    fits = largest(of_values - ratio * heights, runs.together) < 1000 * eps * slopes
    fits &= runs.null & smooth & (largest(turning) <= 1000 * eps * largest(s))
    smooth = jnp.where(runs.together, smooth, gentle)
    return Reading(smooth, rounded | (pairs & fits), vanishes, jnp.where(pairs & fits, ratio, 0))
