"""The pairs of A v = λ B v nearest σ, by Lanczos on C = (A − σB)⁻¹ B (Ericsson and Ruhe, 1980).

C is Hermitian in B's inner product, and its values θ = 1 / (λ − σ) are largest where λ is nearest.
Pairs that pass the verifier are locked, and the next run works on C without them. That finds
further copies, and the pairs that a huge θ has swamped, where σ is all but an eigenvalue.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from jaxdecomp._backend import (
    for_columns,
    in_groups,
    in_use,
    lazy_select,
    on_host,
    repeat,
    select,
    when,
    xp,
)
from jaxdecomp._linalg.dense import dense_eigh
from jaxdecomp._linalg.full import full_eigh, inverse_cholesky
from jaxdecomp._linalg.orthonormal import Columns, Weighted, orthonormalize
from jaxdecomp._linalg.products import (
    column_dots,
    everywhere,
    hermitian_part,
    inner,
    largest,
    matmul,
)
from jaxdecomp._linalg.random import fill_block, fold
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._operators.inverse import Inverse
from jaxdecomp._problems.base import Pairs, Ritz
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._rounding import (
    FLOOR,
    MAX_FLOOR,
    NULL,
    ONE_CHECK_FLOOR,
    OVERLOOKED,
    Rounding,
    cluster_width,
)
from jaxdecomp._solvers.deflated import least_norm, solve_tolerance, tie_widths
from jaxdecomp._solvers.factored import with_factors
from jaxdecomp._solvers.lanczos import Goal, lanczos
from jaxdecomp._solvers.plan import Plan, inverse_sizes
from jaxdecomp._solvers.verify import judged
from jaxdecomp._status import Status

# A run leaves to the next the values below this power of eps times its largest.
_SWAMPED = 0.4
# Of `tol`, the shares for the recurrence and for each solve.
_RUN_SHARE, _SOLVE_SHARE = 0.5, 0.25
# Where B v is short, a residual on A is larger than B's norm shows. So a run that follows an idle
# one aims lower.
_IDLE_SHARE, _MAX_IDLE_RUNS = 1e-3, 2
_GROUP = 8  # of the derivative's systems, which are solved together
# The diagonal moves by this many roundings, so that σ may be exactly an eigenvalue.
_NUDGE = 2.0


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
        _NUDGE,
    )


@dataclasses.dataclass
class _Nearest(Goal):
    """The values θ of one run compete with the locked pairs for k places."""

    problem: Hermitian
    metric: Weighted
    sigma: Array
    locked: Array  # their distances from σ, less a margin; Inf for a free place
    tol: Array
    floor: Array  # a residual on A that no solve can beat
    rounded: Array  # and one that rounding the input would cause

    @property
    def count(self) -> int:
        return min(self.problem.k + 1, self.problem.lengths[0])

    @property
    def weighted(self) -> Weighted:
        return self.metric

    @property
    def has_costly_steps(self) -> bool:
        return on_host() and self.problem.lengths[0] > 100 * self.count

    def priority(self, values: Array) -> Array:
        return xp.abs(values) * xp.where(
            values < 0, 1 - self.problem.flat_rounding().default_tol, 1
        )

    def places(self, values: Array) -> tuple[Array, Array]:
        """The k + 1 nearest of the locked pairs and then these, and their distances."""
        distances = xp.append(self.locked, 1 / self.priority(values))
        order = xp.argsort(distances, stable=True)[: self.problem.k + 1]
        return order, distances[order]

    def noise(self, values: Array) -> Array:
        sizes = xp.abs(values)
        return self.floor * sizes**2 + 2 * FLOOR * epsilon(sizes.dtype) * sizes[0]

    def tolerances(self, values: Array) -> Array:
        """One more solve makes a residual r on C one of r / θ² on A. That may be `tol`·|λ|.

        Near λ = 0 it may be what rounding the input causes, but never more than `tol`·|λ − σ|.
        """
        sizes, tiny = xp.abs(values), xp.finfo(values.dtype).tiny
        shares = xp.abs((self.sigma + self.problem.shift) * values + 1)  # |λ| / |λ − σ|
        relative = xp.minimum(self.tol * shares + self.rounded * sizes, self.tol)
        return sizes * relative + self.noise(values) + tiny

    def is_swamped(self, values: Array) -> Array:
        return xp.abs(values) < epsilon(values.dtype) ** _SWAMPED * xp.abs(values[0])

    def leading(self, values: Array, last: Array, remainder: Columns) -> Array:
        """Rounding adds copies without end, and they mix into those that have converged.

        All residuals lie in one block, so most sums of many copies have none.
        """
        is_apart = xp.abs(xp.diff(values)) > self.noise(values)[1:]
        labels = xp.cumsum(xp.append(False, is_apart)).astype(values.dtype)

        def least_residuals() -> Array:
            together = labels == labels[:, None]
            gram = xp.where(together, inner(last, matmul(remainder.gram, last)), 0)
            traces = xp.sum(xp.where(together, xp.diagonal(gram).real, 0), axis=1)
            return full_eigh(-xp.diag(labels) - gram * reciprocal(2 * traces))[1][:, : self.count]

        plain = xp.eye(len(values), self.count, dtype=last.dtype)
        return when(~everywhere(is_apart[: self.count]), least_residuals, plain)

    def allowed(self, values: Array, extremes: Array, restarts: Array, block: int) -> Array:
        """The first value left out must be sure too, or a better one could hide at its end."""
        values, index, k = values[: self.count], xp.arange(self.count), self.problem.k
        order, distances = self.places(values)
        taken = xp.sum(order[:k] >= k)
        margins = OVERLOOKED * (1 / distances[k - 1] - xp.abs(values))
        allowed = xp.maximum(self.tolerances(values), xp.where(index == taken, margins, 0))
        return xp.where((index > taken) | self.is_swamped(values), xp.inf, allowed)

    def is_whole(self, values: Array, block: int) -> Array:
        """Whether no value that has a place is swamped, or one of a block full of copies."""
        (order, distances), k = self.places(values), self.problem.k
        widths = cluster_width(block) * self.tolerances(values)
        copies = xp.sum(xp.abs(values - values[:, None]) <= widths, axis=0)
        may_displace = xp.abs(values) - 1 / distances[k - 1] > 2 * self.tolerances(values)
        is_doubtful = self.is_swamped(values) | ((copies >= block) & may_displace)
        return everywhere(~is_doubtful | (xp.arange(len(values)) >= xp.sum(order[:k] >= k)))


class _Run(NamedTuple):
    values: Array  # θ
    vectors: Array
    is_whole: Array
    solves: Array
    restarts: Array


def _run(
    goal: _Nearest, solve: Callable[[Array], Array], start: Array, seed: Array, restarts: Array
) -> _Run:
    problem, (n,) = goal.problem, goal.problem.lengths
    if (sizes := inverse_sizes(problem.k, n)) is None:  # the basis is the whole space
        basis = inverse_cholesky(goal.weighted(xp.eye(n, dtype=problem.dtype)))
        values, vectors = full_eigh(inner(duals := goal.weighted(basis), solve(duals)))
        best = xp.argsort(-goal.priority(values), stable=True)[: goal.count]
        values, vectors = values[best], matmul(basis, vectors[:, best])
        return _Run(values, vectors, goal.is_whole(values, n + 1), xp.int32(n), xp.int32(1))
    start = fill_block(start, sizes.block, seed)
    found = lanczos(goal, solve, sizes, start, restarts)
    values = found.values[: goal.count]
    is_whole = found.converged & goal.is_whole(values, sizes.block)
    return _Run(values, found.vectors, is_whole, found.matvecs, found.restarts)


def _rayleigh_ritz(problem: Hermitian, basis: Array) -> Ritz:
    _, _, (images,), duals = problem.ritz(basis[0].real, (basis,))
    a, b = (None if x is None else hermitian_part(inner(basis, x)) for x in (images, duals))
    assert a is not None
    found = dense_eigh(a, b, 0 * problem.shift, epsilon(basis.dtype), problem.usable)
    best = problem.best_first(found.values, epsilon(basis.dtype) * found.sizes)
    turn = partial(matmul, b=found.vectors[0][:, best])
    duals = None if duals is None else turn(duals)
    return Ritz(found.values[best], (turn(basis),), (turn(images),), duals)


class _State(NamedTuple):
    pairs: Pairs
    ritz: Ritz
    is_locked: Array
    is_whole: Array  # whether the last run can have missed no value
    idle: Array  # runs in a row that have not locked their nearest pair
    active: Array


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


def _polished(goal: _Nearest, inverse: Inverse, state: _State, is_open: Array) -> _State:
    """One more solve damps the stiff part of each residual, and clears the null space of B.

    It leaves its own backward error, so a vector that fails then takes a step of Newton's method.
    """
    problem, seed = goal.problem, goal.problem.settings.seed(1)

    def one_pass(point: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        old, is_open, passes = point
        (vectors,), is_first = old.ritz.vectors, passes == 0
        duals = vectors if old.ritz.duals is None else old.ritz.duals
        rhs = lazy_select(~is_first, lambda: old.ritz.residuals[0], duals)
        solve = _outside(inverse, old.ritz, old.is_locked | ~is_first).matmul
        found = for_columns(is_open, solve, rhs)
        vectors = xp.where(is_open, select(is_first, found, vectors - found), vectors)
        ritz = _rayleigh_ritz(problem, orthonormalize(vectors, seed, weighted=goal.weighted))
        new = _verdict(problem, old, ritz, goal.weighted)
        distances = xp.abs(ritz.values - goal.sigma)
        is_reached = (
            distances * epsilon(distances.dtype) ** _SWAMPED <= distances[xp.argmax(is_open)]
        )
        return new, ~new.is_locked & (is_reached | (old.idle > 0)), passes + 1

    def is_needed(point: tuple[_State, Array, Array]) -> Array:
        return (point[2] == 0) | ((point[2] == 1) & xp.any(point[1]))

    return repeat(is_needed, one_pass, (state, is_open, xp.int32(0)))[0]


def pairs_near(problem: Hermitian, rounding: Rounding, inverse: Inverse) -> Pairs:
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
        goal = _Nearest(problem, metric, sigma, distances, share * aim, floor, rounded)
        # Our own factors mostly need no refinement. After the first run it goes as far as it can.
        refined = dataclasses.replace(inverse, tol=xp.where(is_first, inverse.tol, 0))
        is_trusted = on_host() and problem.inverse is None and is_first
        solver = inverse.rough if is_trusted else _outside(refined, state.ritz, state.is_locked)
        seed = fold(problem.settings.seed(4), old.restarts)
        # Pairs that are all there but fall short are quicker to mend than to find again.
        is_rough = state.is_whole & ~state.is_locked
        start = xp.where(is_rough, old.vectors[0], 0)[:, xp.argsort(~is_rough, stable=True)]
        run = _run(goal, solver.matmul, start, seed, max_iter - old.restarts)

        order = goal.places(run.values)[0]
        is_new, following = order[:k] >= k, xp.append(old.values, sigma + 1 / run.values)[order[k]]
        pairs = old._replace(
            next_value=xp.where(k < problem.lengths[0], following, xp.nan),
            matvecs=old.matvecs + run.solves,
            restarts=old.restarts + run.restarts,
        )
        vectors = xp.hstack([old.vectors[0], run.vectors])[:, order[:k]]
        duals = problem.weighted(vectors) if problem.has_mass else None
        merged = state.ritz._replace(
            vectors=(vectors,), duals=duals
        )  # the first pass needs no more
        new = _polished(
            goal, refined, state._replace(pairs=pairs, ritz=merged, is_locked=~is_new), is_new
        )
        pairs = new.pairs._replace(converged=everywhere(new.is_locked) & run.is_whole)
        has_gained = new.is_locked[xp.argmax(is_new)] & (xp.sum(new.is_locked) > xp.sum(~is_new))
        idle = xp.where(has_gained, 0, state.idle + 1)
        active = ~pairs.converged & (idle < _MAX_IDLE_RUNS) & (pairs.restarts < max_iter)
        return select(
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
        return pairs_near(problem, rounding, inverse)

    return with_factors(plan, solve, problem.no_pairs(), problem)


def solve_near(plan: Plan, problem: Any, pairs: Pairs, rhs: Array) -> tuple[Array, Array]:
    """A `DeflatedSolve`. Outside the kept vectors, (λB − A) x = b is

        (I − (λ − σ) C) x = −(A − σB)⁻¹ b,

    which is definite in B's inner product, since every other value is further from σ than λ is.
    """

    def solve(problem: Hermitian, pairs: Pairs, rhs: Array) -> Array:
        problem, (kept,), sigma = problem.prepared(), pairs.vectors, problem.sigma
        nudge = 2 * _NUDGE * epsilon(rhs.dtype) * problem.system_sizes(pairs)
        widths = tie_widths(problem, pairs) + nudge
        assert sigma is not None
        if problem.inverse is None:  # C is singular if a value at σ was dropped, so step aside
            step = epsilon(sigma.dtype) ** (1 / 3) * largest(problem.system_sizes(pairs))
            is_at_sigma = xp.abs(pairs.next_value - sigma) < 4 * largest(widths)
            sigma = xp.where(is_at_sigma, sigma - xp.maximum(step, 32 * largest(widths)), sigma)
        inverse = inverse_at(problem, pairs.rounding, sigma, plan.factors == "sparse")
        deflated = inverse.outside(kept, problem.weighted(kept)).matmul
        flat = widths / xp.fmax(xp.abs(pairs.next_value - sigma), 8 * widths)

        def of_columns(rhs: Array, offsets: Array, flat: Array) -> Array:
            def term(block: Array) -> Array:
                return deflated(problem.weighted(block)) * offsets

            rhs, tol = -deflated(rhs), solve_tolerance(problem)
            x, tied_part = least_norm(lambda x: x - term(x), rhs, flat, tol, None, problem.weighted)
            # That inner product is blind to the null space of B, which one plain step settles.
            return rhs - tied_part + term(x) if problem.has_mass else x

        # The nearest values take far fewer steps than the last.
        rhs = rhs * problem.system_sizes(pairs)
        return in_groups(_GROUP, of_columns, rhs, pairs.values - sigma, flat)

    problem = dataclasses.replace(
        problem, validation=problem.validation.refusing(~pairs.converged, Status.NOT_CONVERGED)
    )
    return with_factors(plan, solve, xp.full_like(rhs, xp.nan), problem, pairs, rhs), 0 * rhs
