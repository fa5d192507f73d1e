"""Block Jacobi–Davidson (Sleijpen and van der Vorst, 1996), the careful solver.

Each iteration takes the Ritz pairs (θ, X) of the span of X and its corrections T, measures their
residuals R, and solves roughly, with P the projection off X,

    Pᴴ (A − θ B) P T = R.

That solve can be preconditioned, by A's diagonal or by the user, so it reaches soft modes beside
stiff ones, where a polynomial in A would need a degree near √(‖A‖ / gap). It may run longer as the
work mounts up. The block holds all k pairs, so a random start misses no copy.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdecomp._backend import for_columns, for_members, lazy_select, repeat, select, xp
from jaxdecomp._linalg.conjugate_residual import step_limit
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import everywhere, project_out, reduce_columns
from jaxdecomp._linalg.random import disjoint_block, fill_block, fold
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Pairs, Ritz
from jaxdecomp._rounding import FLOOR, MAX_FLOOR, Rounding, Sides
from jaxdecomp._solvers.deflated import Search, search
from jaxdecomp._solvers.verify import judged, probe_count, probing

# A solve lowers its residual by a factor in this range: by no more than the vector is off, since
# the step is one of Newton's method, nor than it takes to finish.
_REDUCTIONS = 1e-3, 0.03
# It may take this many steps, or a sixth of all so far. `max_iter` allows as many an iteration.
_STEPS = 300
# An iteration that leaves more than this share of a residual near the floor has stalled.
_STALLED = 0.9
# Once the residuals are small enough, the smallest values get this many to reach two digits.
_EXTRA_ITERATIONS = 12


# What an earlier solver has seen: the rounding, and the width of the spectrum.
Seen = tuple[Rounding, Array]


class _State(NamedTuple):
    ritz: Ritz  # k pairs, and guards
    corrections: Array
    best: Pairs  # frozen once it has converged
    floor: Array
    ratio: Array  # the largest of a wanted pair's residual to what it may be
    extra: Array  # iterations since that fell below 1
    active: Array
    iterations: Array  # common to the batch


class _Systems(NamedTuple):
    """One for each column: its correction equation, or at the end, a probe for missed values."""

    deflated: Sides
    shifts: Array
    nearest: Array  # the pair that each belongs to
    rhs: Array
    reductions: Array
    is_open: Array
    max_steps: Array

    def solve(self, problem: Problem, pairs: Pairs) -> tuple[Search, Array]:
        """The solutions, and each column's diagonal preconditioner. The host solves a subset."""
        deflated = partial(problem.deflated, pairs._replace(vectors=self.deflated))
        whole = deflated(self.shifts, self.nearest)

        def solve(shifts: Array, nearest: Array, rhs: Array, reductions: Array) -> Search:
            system = whole if shifts is self.shifts else deflated(shifts, nearest)
            return search(system, rhs, reductions, self.max_steps)

        arrays = self.shifts, self.nearest, xp.where(self.is_open, self.rhs, 0), self.reductions
        return for_columns(self.is_open, solve, *arrays), whole.damping**2


def _probing(problem: Problem, pairs: Pairs, like: _Systems, seed: Array) -> _Systems:
    """The guards are not deflated here, since a part of what is missing may lie along them."""
    columns = like.nearest
    shifts, probes, tol = probing(problem, pairs, len(columns), fold(seed, 1))
    return _Systems(
        tuple(xp.where(columns < problem.k, x, 0) for x in like.deflated),
        shifts,
        xp.full_like(columns, problem.k - 1),
        probes,
        xp.full_like(like.reductions, tol),
        columns < probe_count(problem),
        xp.full_like(like.max_steps, step_limit(len(probes))),
    )


def davidson(
    problem: Problem, block: int, start: Array | None, seen: Seen | None, may_miss: bool
) -> Pairs:
    """If its start or preconditioner `may_miss` a value, it searches for one at the end."""
    problem, k, seed = problem.prepared(), problem.k, problem.settings.seed(5)
    n, real, max_iter = problem.lengths[0], problem.shift.dtype, problem.settings.max_iter
    columns: Any = np.arange(block, dtype=np.int32)
    is_wanted = columns < k
    grading = seen[0] if seen else problem.equilibrated(problem.flat_rounding(), problem.usable)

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
        ratio, undone = (
            x[0] for x in reduce_columns(maxima=(ratios[:k, None], ~is_done[:k, None]))
        )
        found = every._replace(
            next_value=ritz.values[k],
            converged=undone == 0,
            restarts=state.iterations + 1,
        )

        is_met = found.converged
        # Guards aim at the last wanted value, since their own have no gap to go by.
        shifts = ritz.values
        if problem.target.which != "magnitude":
            shifts = xp.where(is_wanted, shifts, shifts[k - 1])
        spent = old.matvecs.astype(real) / block  # products for each column
        reductions = xp.clip(xp.maximum(angles, 0.5 / xp.maximum(ratios, 16)), *_REDUCTIONS)
        systems = _Systems(
            every.vectors,
            shifts,
            columns,
            ritz.residuals[0],
            reductions,
            state.active & ~is_met & ~is_done,
            xp.maximum(_STEPS, spent / 6).astype(xp.int32),
        )
        is_probing = state.active & is_met & may_miss
        if may_miss:
            probes = partial(_probing, problem, every, systems, stream)
            systems = lazy_select(is_probing, probes, systems)
        solved, scales = systems.solve(problem, every)
        corrections = xp.where(systems.is_open, solved.vectors, scales * ritz.residuals[0])
        matvecs = old.matvecs + len(problem.lengths) * (solved.matvecs + 2 * block)
        active = state.active & ~is_met & ~xp.isnan(ratio)
        if may_miss:
            corrections = select(is_probing, xp.where(solved.flat, solved.vectors, 0), corrections)
            active |= is_probing & ~everywhere(~solved.flat)
            found = found._replace(converged=is_met & everywhere(solved.solved | ~systems.is_open))

        stalled = (ratio * state.floor <= MAX_FLOOR) & (
            ratio > xp.maximum(_STALLED * state.ratio, 1)
        )
        # Only the smallest values can lack digits once their residuals are small enough.
        extra = state.extra + ((ratio <= 1) & ~is_met & (problem.target.which == "smallest"))
        active &= (found.restarts < max_iter) & ((spent / _STEPS).astype(xp.int32) < max_iter)
        return _State(
            ritz,
            corrections,
            best=for_members(state.active, found._replace(matvecs=matvecs), old),
            floor=xp.where(stalled, xp.minimum(2 * state.floor, MAX_FLOOR), state.floor),
            ratio=ratio,
            extra=extra,
            active=active & (extra <= _EXTRA_ITERATIONS + 2),
            iterations=found.restarts,
        )

    guess = xp.zeros((n, 0), problem.dtype) if start is None else start.astype(problem.dtype)
    vectors = disjoint_block(fold(seed, 2**20), (n, block), problem.dtype)
    sides = (vectors, *(xp.zeros((m, block), vectors.dtype) for m in problem.lengths[1:]))
    zeros = xp.zeros(block, real)
    none, infinite = xp.int32(0), xp.asarray(xp.inf, real)
    width = xp.where(
        problem.has_mass, infinite, xp.fmin(seen[1] if seen else infinite, grading.norm)
    )
    blank = Pairs(zeros, sides, zeros, zeros, zeros[0], width, grading, xp.bool_(False), none, none)
    first = _State(
        Ritz(xp.full(block, infinite), sides, sides, vectors if problem.has_mass else None),
        corrections=fill_block(guess, block, seed),
        best=blank._replace(slack=zeros),
        floor=xp.asarray(FLOOR * len(problem.lengths) ** 2, real),
        ratio=infinite,
        extra=none,
        active=problem.usable,
        iterations=none,
    )
    return _first(repeat(lambda state: state.active, iterate, first).best, k)


def _first(pairs: Pairs, k: int) -> Pairs:
    names = "values", "vectors", "residuals", "errors", "slack"
    return pairs._replace(
        **jax.tree.map(lambda x: x[..., :k], {name: getattr(pairs, name) for name in names})
    )
