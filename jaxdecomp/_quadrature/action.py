"""f(A) x ≈ Q f(T) e₁, run to a tolerance.

The error is exactly h(A) q for the next vector q, where h(λ) = β eₘᵀ f[λ, T] e₁ holds the divided
differences of f. So the largest |h| on the spectrum bounds it. We take that over the nodes, an
even grid between them, and a few points beyond.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import batch_max, repeat
from jaxdecomp._linalg.scaling import power_of_two, reciprocal
from jaxdecomp._quadrature.nodes import Heights, Nodes, finite, on_nodes, remainders
from jaxdecomp._quadrature.recurrence import Recurrence, Run

_GRID = 256
_FIRST_TEST = 12
# An f that has been zero at every node may yet have a narrow peak between them.
_SURELY_ZERO = 256


class Action(NamedTuple):
    """For each column, with a unit start vector."""

    coefficients: Array  # f(T) e₁
    excess: Array  # the error bound, over what it may be
    rounding: Array  # the relative error that rounding T may have caused
    felt: Array  # the size of the entries of T that cause it
    undefined: Array  # whether f is not finite on the spectrum


def _judged(f: Heights, nodes: Nodes, tol: Array, eps: Array, count: Array) -> Action:
    values, heights = nodes.values, f(nodes.values)
    weighted = nodes.weighted(heights)
    unit = reciprocal(power_of_two(jnp.max(jnp.abs(finite(weighted)))))
    length = jnp.linalg.norm(unit * finite(weighted))

    grid = jnp.linspace(jnp.min(values), jnp.max(values), _GRID)
    error = unit * jnp.max(
        remainders(f, nodes, jnp.hstack([values, grid, nodes.beyond_ends()]), eps)
    )

    moved = jnp.abs(
        unit * finite(nodes.weighted(f(values + eps * (nodes.sizes + jnp.abs(f.shift))) - heights))
    )
    rounding, unfinished = jnp.linalg.norm(moved), jnp.any(nodes.last != 0)
    excess = jnp.where(error == 0, 0, error / (tol * length + rounding / 4))
    doubtful = ~jnp.all(jnp.isfinite(weighted)) | ((length == 0) & (count < _SURELY_ZERO))
    return Action(
        nodes.coefficients(heights[:, None])[:, 0],
        jnp.where(doubtful & unfinished, 1 / eps, excess),
        rounding * reciprocal(length),
        nodes.sizes[jnp.argmax(moved)],
        nodes.leave_domain(heights) | ~(unfinished | jnp.all(jnp.isfinite(weighted))),
    )


def converge(
    recurrence: Recurrence, run: Run, f: Heights, tol: Array, needed: Array
) -> tuple[Run, Action]:
    """`run`, taken on until f(A) on each start vector is within `tol`, or to its last step."""
    steps, columns = run.alpha.shape
    State = tuple[Run, Action, Array, Array]

    def is_open(found: Action) -> Array:
        return (found.excess > 1) & ~found.undefined

    def stretch(state: State) -> State:
        old, before, goal, _ = state
        run = recurrence.advance(old, goal)
        found = on_nodes(run, f, lambda nodes: _judged(f, nodes, tol, recurrence.eps, run.depth))
        found = found._replace(undefined=found.undefined & (run.lengths > 0))
        keep = ~is_open(before) & (before.excess <= found.excess)
        found = Action(*(jnp.where(keep, x.T, y.T).T for x, y in zip(before, found, strict=True)))
        # Convergence speeds up as it goes, so aim a little short.
        rate = 1.2 * jnp.log(before.excess / found.excess) / (run.depth - old.depth)
        more = jnp.where(rate > 0, jnp.log(found.excess) / rate + 1, jnp.inf)
        more = jnp.clip(jnp.max(jnp.where(is_open(found), more, 0)), 2 + goal / 8, goal)
        goal = jnp.minimum(goal + batch_max(more.astype(jnp.int32)), steps)
        return run, found, goal, needed & jnp.any(is_open(found)) & (run.depth < steps)

    zeros = jnp.zeros(columns, tol.dtype)
    coefficients = jnp.zeros((columns, steps), f(zeros).dtype)
    nothing = Action(coefficients, zeros + 1 / recurrence.eps, zeros, zeros, zeros != 0)
    goal = jnp.clip(run.depth, min(_FIRST_TEST, steps), steps)
    return repeat(lambda state: state[3], stretch, (run, nothing, goal, needed))[:2]


def applied(recurrence: Recurrence, run: Run, coefficients: Array) -> Array:
    """Q times (columns, steps, c) `coefficients`, for the start vectors at their own lengths."""
    return recurrence.combined(run, jnp.swapaxes(coefficients, 0, 1)) * run.lengths[:, None]


def converged_run(
    recurrence: Recurrence, block: Array, f: Heights, tol: Array
) -> tuple[Run, Action]:
    """For a derivative, which has no status: the lengths are NaN where it failed."""
    start = recurrence.begin(block)
    run, found = converge(recurrence, start, f, tol, jnp.all(jnp.isfinite(start.lengths)))
    failed = ((found.excess > 1) | found.undefined) & (run.lengths != 0)
    return run._replace(lengths=jnp.where(failed, jnp.nan, run.lengths)), found
