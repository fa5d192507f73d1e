"""Block Jacobi–Davidson (Sleijpen and van der Vorst, 1996), the careful solver.

Each iteration takes the Ritz pairs (θ, X) of the span of X and its corrections T, measures their
residuals R, and solves roughly, with P the projection off X,

    Pᴴ (A − θ B) P T = R.

That solve can be preconditioned, by A's diagonal or by the user, so it reaches soft modes beside
stiff ones, where a polynomial in A would need a degree near √(‖A‖ / gap). It may run longer as the
work mounts up. The block holds all k pairs, so a random start misses no copy.
"""

from functools import partial
from typing import NamedTuple

import jax
from jax import Array

from jaxdecomp._backend import repeat, select, xp
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import everywhere, largest, project_out
from jaxdecomp._linalg.random import fill_block, fold, random_block
from jaxdecomp._problems.base import Pairs, Problem, Ritz
from jaxdecomp._rounding import FLOOR, MAX_FLOOR, Rounding
from jaxdecomp._solvers.deflated import search
from jaxdecomp._solvers.verify import judged, missed_values

# A solve lowers its residual by a factor in this range: by no more than the vector is off, since
# the step is one of Newton's method, nor than it takes to finish.
_REDUCTIONS = 1e-3, 0.03
# It may take this many steps, or a sixth of all so far. `max_iter` allows as many an iteration.
_STEPS = 300
# An iteration that leaves more than this share of a residual near the floor has stalled.
_STALLED = 0.9
# Once the residuals are small enough, the smallest values get this many to reach two digits.
_EXTRA_ITERATIONS = 12


class _State(NamedTuple):
    ritz: Ritz  # k pairs, and guards
    corrections: Array
    best: Pairs  # frozen once it has converged
    floor: Array
    ratio: Array  # the largest of a wanted pair's residual to what it may be
    extra: Array  # iterations since that fell below 1
    active: Array
    iterations: Array  # common to the batch


def davidson(
    problem: Problem, block: int, start: Array | None, grading: Rounding | None, may_miss: bool
) -> Pairs:
    """If its start or preconditioner `may_miss` a value, it searches for one at the end."""
    problem, k, seed = problem.prepared(), problem.k, problem.settings.seed(5)
    n, real, max_iter = problem.lengths[0], problem.shift.dtype, problem.settings.max_iter
    is_wanted = xp.arange(block) < k
    grading = grading or problem.equilibrated(problem.flat_rounding(), problem.usable)

    def iterate(state: _State) -> _State:
        kept, old, stream = state.ritz, state.best, fold(seed, state.iterations)
        outside = partial(project_out, kept.vectors[0], dual=kept.duals)
        ritz = problem.rayleigh_ritz(
            kept, orthonormalize(state.corrections, stream, outside), stream
        )
        rounding = problem.seeing(grading, ritz.values, ritz.vectors)
        width = xp.maximum(old.width, xp.abs(ritz.values[0] - ritz.values[-1]))
        last_resort = state.extra >= _EXTRA_ITERATIONS
        every, ratios, angles, is_done = judged(
            problem, ritz, rounding, ritz.values[-1], width, state.floor, last_resort
        )
        ratio = largest(xp.where(is_wanted, ratios, 0))
        found = _first(every, k)._replace(
            next_value=ritz.values[k],
            converged=everywhere(is_done | ~is_wanted),
            restarts=state.iterations + 1,
        )

        is_met = found.converged

        # Guards aim at the last wanted value, since their own have no gap to go by.
        shifts = ritz.values
        if problem.target.which != "magnitude":
            shifts = xp.where(is_wanted, shifts, shifts[k - 1])
        spent = old.matvecs // block
        is_open = state.active & ~found.converged & ~is_done
        residuals = ritz.residuals[0]
        system = problem.deflated(every, shifts, slice(None))
        solved = search(
            system,
            xp.where(is_open, residuals, 0),
            xp.clip(xp.maximum(angles, 0.5 / xp.maximum(ratios, 16)), *_REDUCTIONS),
            xp.maximum(_STEPS, spent // 6),
        )
        corrections = xp.where(is_open, solved.vectors, system.damping**2 * residuals)
        matvecs = old.matvecs + len(problem.lengths) * (solved.matvecs + 2 * block)
        active = state.active & ~found.converged & ~xp.isnan(ratio)
        if may_miss:
            missed = missed_values(problem, found, state.active & found.converged, fold(stream, 1))
            lacking = fill_block(xp.where(missed.flat, missed.vectors, 0), block, stream)
            corrections, matvecs = (
                select(found.converged, lacking, corrections),
                matvecs + missed.matvecs,
            )
            active |= ~everywhere(~missed.flat)
            found = found._replace(converged=found.converged & everywhere(missed.solved))

        stalled = (ratio * state.floor <= MAX_FLOOR) & (
            ratio > xp.maximum(_STALLED * state.ratio, 1)
        )
        extra = state.extra + ((ratio <= 1) & ~is_met)
        active &= (found.restarts < max_iter) & (spent // _STEPS < max_iter)
        return _State(
            ritz,
            corrections,
            best=select(state.active, found._replace(matvecs=matvecs), old),
            floor=xp.where(stalled, xp.minimum(2 * state.floor, MAX_FLOOR), state.floor),
            ratio=ratio,
            extra=extra,
            active=active & (extra <= _EXTRA_ITERATIONS + 2),
            iterations=found.restarts,
        )

    guess = xp.zeros((n, 0), problem.dtype) if start is None else start.astype(problem.dtype)
    vectors = orthonormalize(fill_block(guess, block, seed), seed)
    sides = (vectors, *(xp.zeros((m, block), vectors.dtype) for m in problem.lengths[1:]))
    zeros = xp.zeros(k, real)
    none, infinite = xp.int32(0), xp.asarray(xp.inf, real)
    width = xp.where(problem.has_mass, infinite, grading.norm)
    blank = Pairs(zeros, sides, zeros, zeros, zeros[0], width, grading, xp.bool_(False), none, none)
    first = _State(
        Ritz(xp.full(block, infinite), sides, sides, vectors if problem.has_mass else None),
        corrections=random_block(fold(seed, 2**20), (n, block), vectors.dtype),
        best=_first(blank, k),
        floor=xp.asarray(FLOOR * len(problem.lengths) ** 2, real),
        ratio=infinite,
        extra=none,
        active=problem.usable,
        iterations=none,
    )
    return repeat(lambda state: state.active, iterate, first).best


def _first(pairs: Pairs, k: int) -> Pairs:
    names = "values", "vectors", "residuals", "errors"
    return pairs._replace(
        **jax.tree.map(lambda x: x[..., :k], {name: getattr(pairs, name) for name in names})
    )
