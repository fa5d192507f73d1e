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

from jaxdecomp._backend import for_columns, in_groups, in_use, on_host, repeat, select, xp
from jaxdecomp._linalg.dense import dense_eigh
from jaxdecomp._linalg.full import full_eigh, inverse_cholesky
from jaxdecomp._linalg.orthonormal import Weighted, orthonormalize
from jaxdecomp._linalg.products import (
    column_dots,
    everywhere,
    hermitian_part,
    inner,
    largest,
    matmul,
    project_out,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import epsilon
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
_MAX_IDLE_RUNS = 2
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


def _deflated(inverse: Inverse, kept: Array, duals: Array, rhs: Array) -> Array:
    """Both projections are needed: each leaves a rounding error, which a huge θ magnifies."""
    if not kept.shape[1]:
        return inverse.matmul(rhs)
    return project_out(kept, inverse.matmul(project_out(duals, rhs, kept)), duals)


@dataclasses.dataclass
class _Nearest(Goal):
    """The values θ of one run compete with the locked pairs for k places."""

    problem: Hermitian
    metric: Weighted
    sigma: Array
    locked: Array  # their distances from σ, less a margin; Inf for a free place
    floor: Array  # a residual on A that no solve can beat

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

    def tolerances(self, values: Array) -> Array:
        """One more solve makes a residual r on C one of r / θ² on A."""
        sizes = xp.abs(values)
        relative = xp.minimum(xp.abs((self.sigma + self.problem.shift) * values + 1), 1)
        # A looser one would save few solves, and make distinct values pass for copies.
        tol = xp.minimum(self.problem.settings.tol, self.problem.flat_rounding().default_tol)
        own = _RUN_SHARE * tol * relative + self.floor * sizes
        return sizes * own + FLOOR * epsilon(sizes.dtype) * sizes[0] + xp.finfo(sizes.dtype).tiny

    def is_swamped(self, values: Array) -> Array:
        return xp.abs(values) < epsilon(values.dtype) ** _SWAMPED * xp.abs(values[0])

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


def _run(goal: _Nearest, solve: Callable[[Array], Array], seed: Array, restarts: Array) -> _Run:
    problem, (n,) = goal.problem, goal.problem.lengths
    if (sizes := inverse_sizes(problem.k, n)) is None:  # the basis is the whole space
        basis = inverse_cholesky(goal.weighted(xp.eye(n, dtype=problem.dtype)))
        values, vectors = full_eigh(inner(duals := goal.weighted(basis), solve(duals)))
        best = xp.argsort(-goal.priority(values), stable=True)[: goal.count]
        values, vectors = values[best], matmul(basis, vectors[:, best])
        return _Run(values, vectors, goal.is_whole(values, n + 1), xp.int32(n), xp.int32(1))
    start = random_block(seed, (n, sizes.block), problem.dtype)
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
    duals: Array
    is_locked: Array
    idle: Array  # runs in a row that have not locked their nearest pair
    active: Array


def pairs_near(problem: Hermitian, rounding: Rounding, inverse: Inverse) -> Pairs:
    k, sigma, max_iter = problem.k, inverse.sigma, problem.settings.max_iter
    eps, width = epsilon(sigma.dtype), xp.where(problem.has_mass, xp.inf, rounding.norm)
    floor, metric = FLOOR * eps * -largest(-inverse.sizes), problem.metric()

    def improve(state: _State) -> _State:
        old, first = state.pairs, xp.argsort(~state.is_locked, stable=True)
        kept, duals = (
            in_use(xp.where(state.is_locked, x, 0).T[first], xp.sum(state.is_locked)).T
            for x in (old.vectors[0], state.duals)
        )
        # A new value must be nearer than a locked one by more than either may be off.
        noise = eps * problem.sizes(old.rounding, old.values, old.vectors)
        distances = xp.abs(old.values - sigma) * (1 - problem.settings.tol) - NULL * noise
        goal = _Nearest(
            problem,
            metric,
            sigma,
            xp.where(state.is_locked, xp.maximum(distances, 0), xp.inf),
            floor,
        )
        # After the first run, each solve is refined as far as it will go.
        refined = dataclasses.replace(inverse, tol=xp.where(old.restarts == 0, inverse.tol, 0))
        solve = partial(_deflated, refined, kept, duals)
        seed = fold(problem.settings.seed(4), old.restarts)
        # Our own factors mostly need none, so the host's first run goes without.
        is_trusted = on_host() and problem.inverse is None and old.restarts == 0
        run = _run(
            goal, inverse.rough.matmul if is_trusted else solve, seed, max_iter - old.restarts
        )

        order = goal.places(run.values)[0]
        is_new, vectors = order[:k] >= k, xp.hstack([old.vectors[0], run.vectors])[:, order[:k]]
        # One more solve damps the stiff part of each residual, and clears the null space of B.
        purified = for_columns(is_new, lambda x: solve(problem.weighted(x)), vectors)
        vectors = orthonormalize(xp.where(is_new, purified, vectors), seed, weighted=goal.weighted)
        ritz = _rayleigh_ritz(problem, vectors)
        following = xp.append(old.values, sigma + 1 / run.values)[order[k]]
        is_last = state.idle > 0
        verdict = judged(
            problem,
            ritz,
            problem.seeing(old.rounding, ritz.values, ritz.vectors),
            xp.where(k < len(vectors), following, xp.nan),
            width,
            xp.where(is_last, MAX_FLOOR, xp.asarray(ONE_CHECK_FLOOR, sigma.dtype)),
            is_last,
        )
        # An infinite value shows as a mass that is rounding error, or as an error beyond ‖A‖.
        noise = eps * problem.sizes(verdict.pairs.rounding, ritz.values, ritz.vectors)
        is_finite = column_dots(ritz.vectors[0], goal.weighted(ritz.vectors[0])) < 1.1
        is_locked = (
            verdict.is_done & is_finite & (noise <= xp.abs(ritz.values) / 10 + rounding.norm)
        )
        pairs = verdict.pairs._replace(
            converged=everywhere(is_locked) & run.is_whole,
            matvecs=old.matvecs + run.solves + xp.int32(2 * k),
            restarts=old.restarts + run.restarts,
        )
        has_gained = is_locked[xp.argmax(is_new)] & (xp.sum(is_locked) > xp.sum(~is_new))
        idle = xp.where(has_gained, 0, state.idle + 1)
        active = ~pairs.converged & (idle < _MAX_IDLE_RUNS) & (pairs.restarts < max_iter)
        duals = ritz.vectors[0] if ritz.duals is None else ritz.duals
        return select(state.active, _State(pairs, duals, is_locked, idle, active), state)

    blank = problem.no_pairs()._replace(rounding=rounding)
    first = _State(blank, blank.vectors[0], xp.zeros(k, bool), xp.int32(0), problem.usable)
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
        deflated = partial(_deflated, inverse, kept, problem.weighted(kept))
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
