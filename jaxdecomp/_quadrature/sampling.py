"""tr f(A) ≈ the mean of zᴴ f(A) z over random signs z, each by Gauss quadrature.

See Ubaru, Chen and Saad, "Fast estimation of tr(f(A)) via stochastic Lanczos quadrature" (2017).
The dominant pairs are taken out first, as in Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import mapped, repeat, when, xp
from jaxdecomp._jax.moving import Moving
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.products import (
    column_lengths,
    column_squares,
    column_sums,
    everywhere,
    largest,
    reduce_columns,
    squared,
    totals,
)
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.validation import mixture_error, with_mixture
from jaxdecomp._quadrature.action import images
from jaxdecomp._quadrature.dominant import Dominant
from jaxdecomp._quadrature.heights import Family, Heights
from jaxdecomp._quadrature.hutchinson import pooled, scaled_norm, shares_of
from jaxdecomp._quadrature.nodes import Nodes, nodes_of
from jaxdecomp._quadrature.recurrence import Recurrence, Run
from jaxdecomp._quadrature.remainder import fitted, outposts
from jaxdecomp._status import Status, fault, first_fault

# The depth grows until the quadrature error is this share of the sampling error, or if that is
# costly, until it is below it.
_QUADRATURE_SHARE = 0.3
_FIRST_DEPTH, _GROWTH, _COSTLY = 5, 1.4, 150
# An f that has been zero at every node is believed from this depth on.
_SURELY_ZERO = 128
# A slope whose quadrature ends this far from settled, or whose repeated run drifts so far, is NaN.
_LOOSEST_SLOPE = 0.03
# The bound on what lies beyond the nodes is this many times what it usually finds there.
_BOUND_SLACK = 8


class Sampled(NamedTuple):
    recurrence: Recurrence
    run: Run
    dominant: Dominant
    probes: Array  # whose squared lengths add up to the count of the values that are left
    noise: Array  # of a product with a unit vector
    tol: Array

    def rule(self, nodes: Nodes) -> tuple[Array, Array]:
        """The values and weights of the estimate Σ weight · f(value)."""
        weights = nodes.first**2 * column_squares(self.probes)
        weights = xp.append(self.dominant.taken.astype(weights.dtype), weights)
        values = xp.append(self.dominant.values, nodes.values)
        return xp.where(weights > 0, values, nodes.values[0, 0]), weights

    def trial_vectors(self) -> Array:
        """S, such that S Sᴴ is the identity on average."""
        return xp.hstack([self.dominant.rows.T, self.probes])


class Means(NamedTuple):
    """Of some functions, over the values that are left."""

    mean: Array
    change: Array  # of the mean, in the last stretch
    sampling: Array  # its error from the scatter of the probes
    quadrature: Array  # and from the depth of their runs
    size: Array  # the root mean square of the function
    spread: Array  # its standard deviation


class _State(NamedTuple):
    run: Run
    nodes: Nodes
    status: Array
    means: Means
    is_settled: Array


class Estimated(NamedTuple):
    sampled: Sampled
    rule: tuple[Array, Array]
    error: Array
    status: Array


def _means(
    nodes: Nodes, places: Array, inverse: Array, shares: Array, old: Means, *fit: Array
) -> Means:
    """For one function, from its `Fit` at the `places`, and from what noise does to its heights."""
    (heights, unit, moved, remainders, blurred), weights = fit, nodes.first**2
    heights = xp.where(weights == 0, 0, heights)
    means = column_sums(weights * heights)
    moved = unit * moved / 4 + finite(xp.abs(blurred - heights))
    variances, moved, top, bottom, residuals = reduce_columns(
        (weights * squared((heights - means) / unit), weights * moved),
        (*(weights * (nodes.values == nodes.values[end]) for end in (0, -1)), xp.abs(nodes.last)),
        joint=True,
    )
    # Beyond an end f may differ. The weight there is below 1 / π², and below that end's own.
    end = xp.where(places > nodes.values[0], top, xp.where(places < nodes.values[-1], bottom, 0))
    (hidden,) = reduce_columns(maxima=[remainders * xp.fmin(inverse, end / inverse)], joint=True)
    spread, rounding, hidden, residual = totals(
        *(shares * x for x in (unit * xp.sqrt(variances), moved, unit * hidden, residuals))
    )
    mean, sampling = pooled(means, shares)
    # The changes fall about geometrically, and the error is the sum of those to come.
    change = xp.where(old.size < 0, xp.inf, xp.abs(mean - old.mean))
    ratio = xp.fmax(xp.fmin(xp.where(xp.isfinite(old.change), change / old.change, 1), 0.8), 0.2)
    # One change can be small by chance, where f has a step.
    quadrature = xp.maximum(change * ratio / (1 - ratio), finite(old.change) / 8)
    quadrature = xp.where(
        xp.isfinite(change), xp.maximum(quadrature, hidden / _BOUND_SLACK), xp.inf
    )
    quadrature, size = xp.where(residual > 0, quadrature, 0), xp.hypot(xp.abs(mean), spread)
    return Means(mean, change, xp.hypot(sampling, rounding), quadrature, size, spread)


def _deepened(
    sampled: Sampled, f: Heights, family: Family, least_depth: int, needed: Array
) -> _State:
    """Until the rules for all of the `family` are as accurate as the probes' scatter.

    While all have been zero at every node, it goes on to the `least_depth`.
    """
    recurrence, start, _, probes, noise, tol = sampled
    shares, steps = shares_of(probes), recurrence.memory.steps

    def deepen(old: _State) -> _State:
        goal = xp.where(old.means.size[0] < 0, old.run.depth, _GROWTH * old.run.depth + 1)
        run = recurrence.advance(old.run, xp.clip(goal.astype(xp.int32), _FIRST_DEPTH, steps))
        nodes = nodes_of(run, f)
        points = outposts(nodes, f.shift)
        *fit, inverse = fitted(family, nodes, points, f.shift, recurrence.eps, run.depth)
        # Noise in the products widens the spectrum, which no number of probes averages out.
        blur = xp.where(nodes.values == -f.shift, 0, noise)
        above, below = family(xp.stack([nodes.values + blur, nodes.values - blur]))
        each = mapped(partial(_means, nodes, xp.vstack(points), inverse[..., 0], shares))
        means = each(old.means, *(xp.moveaxis(x, -1, 0) for x in (*fit, (above + below) / 2)))

        # Random signs have no scatter on a diagonal matrix. As the depth gets costly, it settles
        # for the scatter that another basis would give.
        depth = run.depth.astype(tol.dtype)
        usual = means.spread * (2 / probes.size) ** 0.5 * xp.minimum(depth / _COSTLY, 1) ** 8
        share = xp.clip(depth / (2 * _COSTLY), _QUADRATURE_SHARE, 1)
        allowed = share * xp.maximum(means.sampling, usual) + tol * (means.size + exact) / 8
        is_unseen = (
            (means.size + exact == 0) & (depth < least_depth) & (largest(xp.abs(nodes.last)) > 0)
        )
        is_settled = everywhere((means.quadrature <= allowed) & ~is_unseen)
        return _State(run, nodes, nodes.status(f, fit[0][..., 0]), means, is_settled)

    def is_open(state: _State) -> Array:
        is_first = state.means.size[0] < 0
        return (
            needed
            & ~state.is_settled
            & (state.status == 0)
            & (is_first | (state.run.depth < steps))
        )

    heights = family(sampled.dominant.values)
    exact = column_sums(xp.where(sampled.dominant.taken[:, None], xp.abs(heights), 0)) / len(probes)
    zero = xp.zeros_like(exact)  # and a negative size marks the start
    blank = Means(zero.astype(heights.dtype), zero, zero, zero, zero - 1, zero)
    return repeat(
        is_open, deepen, _State(start, Nodes.blank(start), xp.int32(0), blank, xp.bool_(False))
    )


def sample(
    recurrence: Recurrence, dominant: Dominant, probes: Array, f: Heights, tol: Array, needed: Array
) -> Estimated:
    has_locked = ~everywhere(~dominant.taken)
    recurrence = dataclasses.replace(recurrence, locked=dominant.rows, has_locked=has_locked)
    probes = recurrence.unlocked(probes)
    exact, taken = totals(xp.where(dominant.taken, xp.abs(f(dominant.values)), 0), dominant.taken)
    start, rest = recurrence.begin(probes), len(probes) - taken.astype(tol.dtype)
    lengths = xp.sqrt(rest * shares_of(probes))
    mixed = recurrence.operator.matmul(with_mixture(xp.tile(start.vector, 2)[:, :4]))
    noise = column_lengths(recurrence.unlocked(mixture_error(mixed)))[0]
    sampled = Sampled(
        recurrence, start._replace(lengths=lengths), dominant, start.vector * lengths, noise, tol
    )
    end = _deepened(sampled, f, f.alone, _SURELY_ZERO, needed)
    means = Means(*(x[0] for x in end.means))
    rounding = 2 * recurrence.eps * (rest * means.size + exact)
    error = scaled_norm(
        xp.stack([rest * means.sampling, rest * means.quadrature, dominant.bias, rounding])
    )
    status = first_fault(end.status, fault(~end.is_settled, Status.NOT_CONVERGED))
    return Estimated(sampled._replace(run=end.run), sampled.rule(end.nodes), error, status)


def summed(f: Heights, values: Array, weights: Array) -> Array:
    return xp.sum(weights * f(values))


def linearised(
    sampled: Sampled, f: Heights, moving: Moving
) -> Callable[[Operator, Heights], Array]:
    """A function with the trace's first derivative, tr Sᴴ (f′(A) dA + df(A)) S.

    The runs go on until they resolve those slopes, which may take more steps than f did.
    """
    dominant, probes = sampled.dominant, sampled.probes

    def family(x: Array) -> Array:
        return xp.stack(f.derived(moving, x), axis=-1)

    run, nodes, _, means, _ = _deepened(sampled, f, family, 0, xp.bool_(True))
    is_sound = everywhere(means.quadrature <= _LOOSEST_SLOPE * means.size)
    values, weights = sampled.rule(nodes)
    weights *= (factor := xp.where(is_sound, 1, xp.nan).astype(weights.dtype))
    if not moving.arguments[0]:
        return lambda _, f: summed(f, values, weights)
    recurrence = dataclasses.replace(sampled.recurrence, slack=xp.full_like(factor, _LOOSEST_SLOPE))
    heights = factor * f.with_slopes(nodes.values)[1].conj()
    rest = images(recurrence, run, nodes, heights[..., None])[..., 0]
    vectors, slopes = dominant.rows.T, f.with_slopes(dominant.values)[1]

    def linear(a: Operator, f: Heights) -> Array:
        def of_dominant() -> Array:
            return xp.sum(slopes * vectors.conj() * a.matmul(vectors))

        total = xp.sum(rest.conj() * a.matmul(probes))
        total += when(recurrence.has_locked, of_dominant, xp.zeros_like(total))
        return summed(f, values, weights) + (total if f.is_complex else total.real)

    return linear
