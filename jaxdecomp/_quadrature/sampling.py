"""The trace of f(A): the dominant eigenvalues one by one, and the rest by random probes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import scipy.special
from jax import Array, lax

from jaxdecomp._backend import repeat, when
from jaxdecomp._linalg.graded import graded_eigh
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import (
    column_dots,
    column_sums,
    from_rows,
    inner,
    matmul,
    project_out,
)
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.validation import mixture_error, with_mixture
from jaxdecomp._problems.base import Problem, Settings
from jaxdecomp._quadrature.action import applied, converge
from jaxdecomp._quadrature.nodes import Heights, Nodes, finite, on_nodes, remainders
from jaxdecomp._quadrature.recurrence import Recurrence, Run
from jaxdecomp._solvers.lanczos import krylov_space

# A pair is taken out if its residual is this share of its distance from the bulk, both in value and
# in height. The bias is the square of that.
_LOCKED = 3e-3
# The depth grows until the quadrature error is this share of the sampling error, or if that is
# costly, until it is below it.
_QUADRATURE_SHARE = 0.3
_FIRST_DEPTH, _GROWTH, _COSTLY = 5, 1.4, 150
# The gradient's vectors are this many times less accurate than the mean of f, within limits.
_SLOPE_SLACK, _LOOSEST_SLOPE = 10, 1e-2
# The bound on what lies beyond the nodes is this many times what it usually finds there.
_BOUND_SLACK = 8
_LINEAR_RANK = 16


class Dominant(NamedTuple):
    values: Array
    rows: Array  # the vectors; those that are taken out come first, and the others are zero
    taken: Array
    bias: Array


class Sampled(NamedTuple):
    """The estimate is Σ weights · f(values)."""

    values: Array
    weights: Array
    error: Array
    converged: Array
    undefined: Array
    # For the derivative:
    dominant: Dominant
    recurrence: Recurrence
    run: Run
    probes: Array  # whose squared lengths add up to the count of the values that are left
    slope_tol: Array


def signs(settings: Settings, n: int, count: int, dtype: jnp.dtype) -> Array:
    words = settings.key_words
    key = jax.random.wrap_key_data(words, impl="threefry2x32" if len(words) == 2 else "rbg")
    bits = jax.random.bits(key, (n, -(-count // 32), 1), jnp.uint32) >> jnp.arange(
        32, dtype=jnp.uint32
    )
    return jnp.where(bits.reshape(n, -1)[:, :count] & 1, -1, 1).astype(dtype)


def _norm(x: Array) -> Array:
    unit = power_of_two(jnp.max(jnp.abs(x)))
    return unit * jnp.linalg.norm(x / unit)


def _pooled(means: Array, shares: Array) -> tuple[Array, Array]:
    """The mean of the probes' Rayleigh quotients, and its standard error.

    That is widened by Student's factor, so that two of them cover 95% with few probes too.
    """
    count, mean = len(means), jnp.sum(shares * means)
    factor = float(scipy.special.stdtrit(count - 1, 0.977) / 2 * (count / (count - 1)) ** 0.5)
    return mean, factor * _norm(shares * (means - mean))


def _shares(probes: Array) -> Array:
    squares = column_dots(probes, probes)
    return squares * reciprocal(jnp.sum(squares))


def dominant_pairs(problem: Problem, f: Heights, block: int, size: int) -> Dominant:
    """The pairs that converge in one block Krylov space of this `size`."""
    krylov = krylov_space(problem, block, size)
    values, turns = graded_eigh(krylov.hermitian)
    last = turns[-block:]
    residuals = jnp.sqrt(
        jnp.abs(column_dots(last, matmul(inner(krylov.remainder, krylov.remainder), last)))
    )
    # The start vectors are random, so their weights on the values show where the bulk is.
    order = jnp.argsort(values)
    mass = jnp.cumsum(column_dots(turns[:block], turns[:block])[order])
    bulk = values[order[jnp.argmax(mass >= block / 2)]]
    heights = f(values)
    rise = jnp.maximum(*(jnp.abs(f(values + x) - heights) for x in (residuals, -residuals)))
    distance, lead = jnp.abs(values - bulk), jnp.abs(heights - f(bulk))
    taken = (residuals < _LOCKED * distance) & (rise <= _LOCKED * lead) & jnp.isfinite(heights)
    bias = jnp.sum(
        jnp.where(taken, lead * residuals * reciprocal(distance) * rise * reciprocal(lead), 0)
    )
    order = jnp.argsort(~taken)
    rows = from_rows(krylov.basis, jnp.where(taken, turns, 0)[:, order]).T
    return Dominant(jnp.where(taken, values, bulk)[order], rows, taken[order], bias)


def sample(
    recurrence: Recurrence, dominant: Dominant, probes: Array, f: Heights, tol: Array, needed: Array
) -> Sampled:
    """Gauss quadrature for each probe, to the depth that their scatter calls for."""
    recurrence = dataclasses.replace(recurrence, locked=dominant.rows)
    probes, steps = recurrence.unlocked(probes), recurrence.memory.steps
    shares, rest = _shares(probes), (len(probes) - jnp.sum(dominant.taken)).astype(tol.dtype)
    start = recurrence.begin(probes)
    mixed = with_mixture(jnp.tile(start.vector, 2)[:, :4])
    noise = jnp.linalg.norm(recurrence.unlocked(mixture_error(recurrence.operator.matmul(mixed))))
    exact = jnp.where(dominant.taken, f(dominant.values), 0)

    class State(NamedTuple):
        run: Run
        values: Array
        weights: Array
        mean: Array
        change: Array  # of the mean, in the last stretch
        sampling: Array
        quadrature: Array
        size: Array  # the root mean square of f
        spread: Array  # its standard deviation
        undefined: Array

    def allowed(state: State) -> Array:
        # Random signs have no scatter on a diagonal matrix. As the depth gets costly, it settles
        # for the scatter that another basis would give.
        usual = (
            state.spread
            * (2 / probes.size) ** 0.5
            * jnp.minimum(state.run.depth / _COSTLY, 1).astype(tol.dtype) ** 8
        )
        finest = tol * (state.size + jnp.sum(jnp.abs(exact)) / rest) / 8
        share = jnp.clip(state.run.depth / (2 * _COSTLY), _QUADRATURE_SHARE, 1).astype(tol.dtype)
        return share * jnp.maximum(state.sampling, usual) + finest

    def rule(nodes: Nodes) -> tuple[Array, ...]:
        used = nodes.first != 0
        values = jnp.where(used, nodes.values, nodes.values[jnp.argmax(jnp.abs(nodes.first))])
        weights, heights = nodes.first**2 / jnp.sum(nodes.first**2), f(values)
        # Noise in the products widens the spectrum, which no number of probes averages out.
        bend = (f(values + noise) + f(values - noise)) / 2 - heights
        moved = jnp.abs(finite(f(values + recurrence.eps * nodes.sizes) - heights)) / 4 + jnp.abs(
            finite(bend)
        )
        mean, points = jnp.sum(weights * heights), nodes.beyond_ends()
        # Beyond an end f may differ. The mass there is below 1 / π², and that end's weight.
        inverse = jnp.abs(
            jnp.sum(nodes.first * nodes.last * reciprocal(points[:, None] - values), axis=1)
        )
        ends = jnp.stack(
            [jnp.max(jnp.where(values == end, weights, 0)) for end in (values.min(), values.max())]
        )
        mass = jnp.minimum(inverse**2, jnp.repeat(ends, len(points) // 2))
        hidden = (
            jnp.max(remainders(f, nodes, points, recurrence.eps) * reciprocal(inverse) * mass)
            / _BOUND_SLACK
        )
        sums = mean, _norm(nodes.first * (heights - mean)), jnp.sum(weights * moved), hidden
        return values, weights, *sums, nodes.leave_domain(heights), jnp.any(nodes.last != 0)

    def deepen(old: State) -> State:
        goal = jnp.maximum((_GROWTH * old.run.depth + 1).astype(jnp.int32), _FIRST_DEPTH)
        run = recurrence.advance(old.run, jnp.minimum(goal, steps))
        values, weights, means, spreads, moved, hidden, undefined, unfinished = on_nodes(
            run, f, rule
        )
        mean, sampling = _pooled(means, shares)
        # The changes fall about geometrically, and the error is the sum of those to come.
        change = jnp.where(old.run.depth == 0, jnp.inf, jnp.abs(mean - old.mean))
        ratio = jnp.where(jnp.isfinite(old.change), change / old.change, 1)
        ratio = jnp.clip(jnp.nan_to_num(ratio, nan=1), 0.2, 0.8)
        spread, rounding, hidden = (jnp.sum(shares * x) for x in (spreads, moved, hidden))
        size = jnp.hypot(jnp.abs(mean), spread)
        unseen = ~jnp.isfinite(change) | ((size == 0) & (run.depth < 128) & ~jnp.any(exact != 0))
        # One change can be small by chance, where f has a step.
        quadrature = jnp.maximum(change * ratio / (1 - ratio), finite(old.change) / 8)
        quadrature = jnp.where(unseen, jnp.inf, jnp.maximum(quadrature, hidden))
        quadrature = jnp.where(jnp.any(unfinished), quadrature, 0)
        sampling = jnp.hypot(sampling, rounding)
        return State(
            run,
            values,
            weights,
            mean,
            change,
            sampling,
            quadrature,
            size,
            spread,
            jnp.any(undefined),
        )

    def is_open(state: State) -> Array:
        deep_enough = state.quadrature <= allowed(state)
        return needed & ~deep_enough & ~state.undefined & (state.run.depth < steps)

    zero, empty = jnp.zeros_like(tol), jnp.zeros((probes.shape[1], steps), tol.dtype)
    first = State(
        start, empty, empty, 0 * exact[0], zero, zero, zero + jnp.inf, zero, zero, zero != 0
    )
    end = repeat(is_open, deepen, first)
    values = jnp.where(end.weights > 0, end.values, end.values[0, 0])
    rounding = 2 * recurrence.eps * (rest * end.size + jnp.sum(jnp.abs(exact)))
    parts = rest * end.sampling, rest * end.quadrature, dominant.bias, rounding
    return Sampled(
        jnp.append(jnp.where(dominant.taken, dominant.values, values[0, 0]), values),
        jnp.append(dominant.taken, rest * shares[:, None] * end.weights),
        error=_norm(jnp.stack(parts)),
        converged=end.quadrature <= allowed(end),
        undefined=end.undefined,
        dominant=dominant,
        recurrence=recurrence,
        run=end.run,
        probes=probes * jnp.sqrt(rest * reciprocal(jnp.sum(end.run.lengths**2))),
        slope_tol=jnp.clip(_SLOPE_SLACK * end.sampling * reciprocal(end.size), tol, _LOOSEST_SLOPE),
    )


def trial_vectors(sampled: Sampled) -> Array:
    """S, such that S Sᴴ is the identity on average."""
    return jnp.hstack([sampled.dominant.rows.T, sampled.probes])


def slope_in_matrix(sampled: Sampled, f: Heights) -> Callable[[Operator], Array]:
    """The map from a change of A to that of the trace, which is tr Sᴴ f′(A) dA S."""
    recurrence, dominant = (
        dataclasses.replace(sampled.recurrence, slack=sampled.slope_tol),
        sampled.dominant,
    )
    slope = dataclasses.replace(f, derived=True)
    run, found = converge(recurrence, sampled.run, slope, sampled.slope_tol, ~sampled.undefined)
    lengths = jnp.sqrt(column_dots(sampled.probes, sampled.probes))
    # Short of `_LOOSEST_SLOPE` the bound is still far above the error, and the probes' noise.
    failed = found.undefined | ~(found.excess * sampled.slope_tol < 1)
    run = run._replace(lengths=jnp.where(failed, jnp.nan, lengths))
    rest = applied(recurrence, run, found.coefficients.conj()[..., None])[..., 0]
    vectors, slopes = dominant.rows.T, finite(slope(dominant.values))

    def linear(change: Operator) -> Array:
        total = jnp.sum(rest.conj() * change.matmul(sampled.probes))
        exact = lambda: jnp.sum(slopes * vectors.conj() * change.matmul(vectors))  # noqa: E731
        return total + when(dominant.taken[0], exact, jnp.zeros_like(total))

    return linear


def linear_trace(a: Operator, settings: Settings, count: int) -> tuple[Array, Array]:
    """The trace of any square A, and its error. Whatever the basis Q is, it has no bias:

    tr A = tr Qᴴ A Q + E zᴴ P A P z, with P = I − Q Qᴴ
    """
    n, fixed = a.shape[0], lax.stop_gradient(a)
    probes, basis = jnp.split(signs(settings, n, count + _LINEAR_RANK, a.dtype), [count], axis=1)
    basis = lax.fori_loop(
        0, 2, lambda _, x: orthonormalize(fixed.matmul(x), settings.seed(4)), basis
    )
    block = jnp.hstack([basis, project_out(basis, probes)])
    sums = column_sums(block.conj() * a.matmul(block))
    exact, means = jnp.split(sums / column_dots(block, block), [_LINEAR_RANK])
    mean, error = _pooled(means, _shares(block[:, _LINEAR_RANK:]))
    rest = n - _LINEAR_RANK
    rounding = 2 * epsilon(a.dtype) * (jnp.sum(jnp.abs(exact)) + rest * jnp.abs(mean))
    return jnp.sum(exact) + rest * mean, lax.stop_gradient(rest * error + rounding)
