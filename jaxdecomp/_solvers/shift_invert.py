"""The pairs of A v = λ B v nearest σ, by Lanczos on C = (A − σB)⁻¹ B (Ericsson and Ruhe, 1980).

C is Hermitian in B's inner product, and its values θ = 1 / (λ − σ) are largest where λ is nearest.
Pairs that pass the verifier are locked, and the next run works on C without them. That finds
further copies, and the pairs that a huge θ has swamped, where σ is all but an eigenvalue.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import (
    branch,
    for_columns,
    for_members,
    in_use,
    lazy_select,
    on_host,
    repeat,
    select,
    xp,
)
from jaxdecomp._linalg.dense import dense_eigh
from jaxdecomp._linalg.full import cholesky, full_eigh, triangular_inverse
from jaxdecomp._linalg.orthonormal import Weighted, orthonormalize
from jaxdecomp._linalg.products import (
    column_dots,
    everywhere,
    hermitian_part,
    inner,
    matmul,
)
from jaxdecomp._linalg.random import fill_block, fold
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.inverse import Inverse
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Pairs, Ritz
from jaxdecomp._rounding import (
    FLOOR,
    MAX_FLOOR,
    NULL,
    ONE_CHECK_FLOOR,
    Rounding,
)
from jaxdecomp._solvers.factored import with_factors
from jaxdecomp._solvers.lanczos import lanczos
from jaxdecomp._solvers.nearest import Nearest
from jaxdecomp._solvers.plan import Plan, inverse_sizes, restarts_before_dense
from jaxdecomp._solvers.verify import judged

# Of `tol`, the shares for the recurrence and for each solve.
_RUN_SHARE, _SOLVE_SHARE = 0.5, 0.25
# Where B v is short, a residual on A is larger than B's norm shows. So a run that follows an idle
# one aims lower.
_IDLE_SHARE, _MAX_IDLE_RUNS = 1e-3, 2
_NEWTON_STEPS = 2
# The diagonal moves by this many roundings, so that σ may be exactly an eigenvalue.
NUDGE = 2.0


def inverse_at(problem: Hermitian, rounding: Rounding, sigma: Array, is_sparse: bool) -> Inverse:
    sizes = xp.minimum(rounding.rows, 3 * rounding.norm) + xp.abs(sigma) * problem.mass_rows
    tol = _SOLVE_SHARE * problem.settings.tol
    return Inverse.of(
        problem.operator,
        problem.mass_operator,
        sigma,
        sizes,
        tol,
        problem.inverse,
        is_sparse,
        NUDGE,
    )


class _State(NamedTuple):
    pairs: Pairs
    ritz: Ritz
    is_locked: Array
    is_whole: Array  # whether the last run can have missed no value
    idle: Array  # runs in a row that have not locked their nearest pair
    active: Array


class _Run(NamedTuple):
    values: Array  # θ
    vectors: Array
    is_whole: Array
    solves: Array
    restarts: Array


def _on_whole_space(goal: Nearest, solver: Operator) -> _Run:
    """For B = L Lᴴ, the values of C are those of Lᴴ (A − σB)⁻¹ L."""
    (n,), dtype = goal.problem.lengths, goal.problem.dtype
    factor = cholesky(goal.weighted(xp.eye(n, dtype=dtype)))
    values, vectors = full_eigh(inner(factor, solver.matmul(factor)))
    best = xp.argsort(-goal.priority(values), stable=True)[: goal.count]
    values, vectors = values[best], inner(triangular_inverse(factor), vectors[:, best])
    return _Run(values, vectors, goal.is_whole(values, n + 1), xp.int32(n), xp.int32(1))


def _run(plan: Plan, goal: Nearest, solver: Operator, state: _State) -> _Run:
    """By Lanczos, unless the plan has a dense run behind it and the last one was idle."""
    problem, (n,), done = goal.problem, goal.problem.lengths, state.pairs.restarts
    if plan.formed or (sizes := inverse_sizes(problem.k, n)) is None:
        return _on_whole_space(goal, solver)

    def by_lanczos() -> _Run:
        # Pairs that are all there but fall short are quicker to mend than to find again.
        is_rough, seed = state.is_whole & ~state.is_locked, fold(problem.settings.seed(4), done)
        start = xp.where(is_rough, state.pairs.vectors[0], 0)[:, xp.argsort(~is_rough, stable=True)]
        left = problem.settings.max_iter - done
        left = xp.minimum(left, restarts_before_dense(n)) if plan.fallback else left
        found = lanczos(goal, solver.matmul, sizes, fill_block(start, sizes.block, seed), left)
        values = found.values[: goal.count]
        is_whole = found.converged & goal.is_whole(values, sizes.block)
        return _Run(values, found.vectors, is_whole, found.matvecs, found.restarts)

    if plan.fallback is None:
        return by_lanczos()
    return branch(
        state.active & (state.idle > 0), lambda: _on_whole_space(goal, solver), by_lanczos
    )


def _rayleigh_ritz(problem: Hermitian, basis: Array) -> Ritz:
    _, _, (images,), duals = problem.ritz(basis[0].real, (basis,))
    a, b = (None if x is None else hermitian_part(inner(basis, x)) for x in (images, duals))
    assert a is not None
    found = dense_eigh(a, b, 0 * problem.shift, epsilon(basis.dtype), problem.usable)
    best = problem.best_first(found.values, epsilon(basis.dtype) * found.sizes)
    turn = partial(matmul, b=found.vectors[0][:, best])
    duals = None if duals is None else turn(duals)
    return Ritz(found.values[best], (turn(basis),), (turn(images),), duals)


def _outside(inverse: Inverse, ritz: Ritz, chosen: Array) -> Inverse:
    first, duals = xp.argsort(~chosen, stable=True), ritz.duals
    both = ritz.vectors[0], ritz.vectors[0] if duals is None else duals
    return inverse.outside(
        *(in_use(xp.where(chosen, x, 0).T[first], xp.sum(chosen)).T for x in both)
    )


def _verdict(problem: Hermitian, state: _State, ritz: Ritz, metric: Weighted) -> _State:
    old, is_last, eps = state.pairs, state.idle > 0, epsilon(problem.shift.dtype)
    rounding = problem.seeing(old.rounding, ritz.values, ritz.vectors)
    floor = xp.where(is_last, MAX_FLOOR, xp.asarray(ONE_CHECK_FLOOR, problem.shift.dtype))
    verdict = judged(problem, ritz, rounding, old.next_value, old.width, floor, is_last)
    # An infinite value shows as a mass that is rounding error, or as an error beyond ‖A‖.
    is_finite = column_dots(ritz.vectors[0], metric(ritz.vectors[0])) < 1.1
    noise = eps * problem.sizes(rounding, ritz.values, ritz.vectors)
    is_finite &= noise <= xp.abs(ritz.values) / 10 + old.rounding.norm
    pairs = verdict.pairs._replace(
        matvecs=old.matvecs + xp.int32(2 * problem.k), restarts=old.restarts
    )
    return state._replace(pairs=pairs, ritz=ritz, is_locked=verdict.is_done & is_finite)


def _polished(goal: Nearest, inverse: Inverse, state: _State, is_open: Array) -> _State:
    """One more solve damps the stiff part of each residual, and clears the null space of B.

    It leaves its own backward error, so a vector that fails then takes steps of Newton's method.
    """
    problem, seed = goal.problem, goal.problem.settings.seed(1)

    def one_pass(point: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        old, is_open, passes = point
        (vectors,), is_first = old.ritz.vectors, passes == 0
        duals = vectors if old.ritz.duals is None else old.ritz.duals
        rhs = lazy_select(~is_first, lambda: old.ritz.residuals[0], duals)
        solve = _outside(inverse, old.ritz, old.is_locked | (is_open & ~is_first)).matmul
        found = for_columns(is_open, solve, rhs)
        vectors = xp.where(is_open, select(is_first, found, vectors - found), vectors)
        ritz = _rayleigh_ritz(problem, orthonormalize(vectors, seed, weighted=goal.weighted))
        new = _verdict(problem, old, ritz, goal.weighted)
        # A swamped vector is far off, and waits for the next run.
        is_close = new.pairs.residuals <= epsilon(goal.tol.dtype) ** 0.5 * problem.system_sizes(
            new.pairs
        )
        return new, ~new.is_locked & is_close, passes + 1

    def is_needed(point: tuple[_State, Array, Array]) -> Array:
        return (point[2] == 0) | ((point[2] <= _NEWTON_STEPS) & xp.any(point[1]))

    return repeat(is_needed, one_pass, (state, is_open, xp.int32(0)))[0]


def pairs_near(plan: Plan, problem: Hermitian, rounding: Rounding, inverse: Inverse) -> Pairs:
    k, sigma, (tol, max_iter, _) = problem.k, inverse.sigma, problem.settings
    eps, metric = epsilon(sigma.dtype), problem.metric()
    # A looser one would save few solves, and make distinct values pass for copies.
    aim = xp.minimum(tol, rounding.default_tol)
    # The nudge alone spreads the copies of a value by a few roundings of their rows.
    floor = 2 * FLOOR * eps / xp.mean(1 / inverse.sizes)
    rounded = problem.validation.eps / xp.mean(1 / rounding.rows)

    def improve(state: _State) -> _State:
        old, is_first = state.pairs, state.pairs.restarts == 0
        # A new value must be nearer than a locked one by more than either may be off.
        noise = eps * problem.sizes(old.rounding, old.values, old.vectors)
        distances = xp.maximum(xp.abs(old.values - sigma) * (1 - tol) - NULL * noise, 0)
        distances = xp.where(state.is_locked, distances, xp.inf)
        share = xp.where(state.idle > 0, _IDLE_SHARE, xp.asarray(_RUN_SHARE, aim.dtype))
        goal = Nearest(problem, metric, sigma, distances, share * aim, floor, rounded)
        # Our own factors mostly need no refinement. After the first run it goes as far as it can.
        refined = dataclasses.replace(inverse, tol=xp.where(is_first, inverse.tol, 0))
        is_trusted = on_host() and problem.inverse is None and is_first
        solver = inverse.rough if is_trusted else _outside(refined, state.ritz, state.is_locked)
        run = _run(plan, goal, solver, state)

        order = goal.places(run.values)[0]
        is_new, following = order[:k] >= k, xp.append(old.values, sigma + 1 / run.values)[order[k]]
        pairs = old._replace(
            next_value=xp.where(k < problem.lengths[0], following, xp.nan),
            matvecs=old.matvecs + run.solves,
            restarts=old.restarts + run.restarts,
        )
        vectors = xp.hstack([old.vectors[0], run.vectors])[:, order[:k]]
        duals = problem.weighted(vectors) if problem.has_mass else None
        # The first pass needs no values and no images.
        merged = state.ritz._replace(vectors=(vectors,), duals=duals)
        found = state._replace(pairs=pairs, ritz=merged, is_locked=~is_new)
        new = _polished(goal, refined, found, is_new)
        pairs = new.pairs._replace(converged=everywhere(new.is_locked) & run.is_whole)
        has_gained = new.is_locked[xp.argmax(is_new)] & (xp.sum(new.is_locked) > xp.sum(~is_new))
        idle = xp.where(has_gained, 0, state.idle + 1)
        active = ~pairs.converged & (idle < _MAX_IDLE_RUNS) & (pairs.restarts < max_iter)
        return for_members(
            state.active, _State(pairs, new.ritz, new.is_locked, run.is_whole, idle, active), state
        )

    width = xp.where(problem.has_mass, xp.inf, rounding.norm)
    blank = problem.no_pairs()._replace(rounding=rounding, width=width)
    ritz = Ritz(
        blank.values, blank.vectors, blank.vectors, blank.vectors[0] if problem.has_mass else None
    )
    first = _State(blank, ritz, xp.zeros(k, bool), xp.bool_(False), xp.int32(0), problem.usable)
    return repeat(lambda state: state.active, improve, first).pairs


def shift_invert(plan: Plan, problem: Hermitian) -> Pairs:
    def solve(problem: Hermitian) -> Pairs:
        problem = problem.prepared()
        assert problem.sigma is not None
        rounding = problem.equilibrated(problem.flat_rounding(), problem.usable)
        inverse = inverse_at(problem, rounding, problem.sigma, plan.factors == "sparse")
        return pairs_near(plan, problem, rounding, inverse)

    return with_factors(plan, solve, problem.no_pairs(), problem)
