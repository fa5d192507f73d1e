"""The thick-restart loop that every iterative method shares.

A cycle grows the basis, takes its Ritz pairs, and keeps the best of them for the next cycle.
Counters that steer the loops are common to a `vmap` batch, which keeps them cheap; each member's
answer is frozen as soon as it has converged.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.control import batch_max, select
from jaxdecomp._numerics.noise import fill_block, fold, noise
from jaxdecomp._numerics.pairs import Pairs, side
from jaxdecomp._numerics.scaling import default_tol, reciprocal, rounding_floor
from jaxdecomp._solvers.audit import audit, may_hide_copies
from jaxdecomp._solvers.basis import (
    Basis,
    empty_basis,
    next_columns,
    residual_norms,
    ritz_pairs,
    store,
)
from jaxdecomp._solvers.chebyshev import Filter, apply_filter, design_filter
from jaxdecomp._solvers.problem import Problem

# Where rounding stalls a residual above the floor, the floor rises toward this many eps·‖A‖.
_MAX_FLOOR = 64.0
# Each restart rounds the kept columns again, so they are rebuilt this often.
_REBUILD_EVERY = 8
# The spectrum is taken to end within this many residuals of the farthest Ritz value.
_REACH = 1.5


class Plan(NamedTuple):
    """The shape of a Krylov run. `keep` and `size` are multiples of `block`."""

    block: int
    keep: int  # columns that survive a restart
    size: int  # columns of the basis
    filtered: bool = False  # only with `keep` equal to `block`
    audited: bool = True  # not needed by a random block of k or more, which misses no copy

    @property
    def replaces_basis(self) -> bool:
        """A basis of one block is subspace iteration, for the top of a semidefinite matrix."""
        return self.size == self.block

    @property
    def room(self) -> int:
        """Blocks to add per cycle."""
        return 1 if self.replaces_basis else (self.size - self.keep) // self.block


class _State(NamedTuple):
    basis: Basis
    source: tuple[Array, Array]  # a block and its product, from which the next block comes
    polynomial: Filter
    best: Pairs
    far: Array  # the least `side * value` that the spectrum is thought to reach
    floor: Array
    excess: Array  # the worst ratio of residual to allowance at the last restart
    met_tol: Array  # in any cycle so far
    active: Array
    # Common to the batch:
    cycle: Array
    steps: Array  # blocks to add in the next cycle
    rebuild: Array


def solve_krylov(problem: Problem, plan: Plan) -> Pairs:
    problem = dataclasses.replace(problem, operator=problem.operator.prepared())

    def any_active(state: _State) -> Array:
        return batch_max(state.active)

    def converge(state: _State) -> _State:
        return lax.while_loop(any_active, lambda state: _cycle(problem, plan, state), state)

    state = _first_state(problem, plan)
    if not plan.audited:
        return converge(state).best
    return lax.while_loop(any_active, lambda s: _audited(problem, plan, s, converge(s)), state).best


def _first_state(problem: Problem, plan: Plan) -> _State:
    basis, k = empty_basis(problem, plan.size), problem.k
    seed, zero = fold(problem.seed, 0), jnp.zeros_like(problem.tol)
    if problem.start is None:
        block = noise(seed, (len(basis.right), plan.block), basis.right.dtype)
        steps = plan.size // plan.block
        if plan.replaces_basis:  # a power step makes the first Ritz values worth having
            block = problem.operator.matmul(block)
    else:
        block, steps = fill_block(problem.start, plan.block, seed), plan.keep // plan.block
    left = None if basis.left is None else basis.left[:, :k]
    zeros = jnp.zeros(k, zero.dtype)
    best = Pairs(zeros, basis.right[:, :k], left, zeros, jnp.bool_(False), zero, jnp.int32(0))
    return _State(
        basis=basis,
        source=(block, block),
        polynomial=Filter.identity(zero),
        best=best,
        far=zero + jnp.inf,
        floor=zero + problem.first_floor,
        excess=reciprocal(problem.allowance(zero + 1, zero + 1)),
        met_tol=jnp.bool_(False),
        active=problem.usable,
        cycle=jnp.int32(0),
        steps=jnp.int32(steps),
        rebuild=jnp.bool_(False),
    )


def _grow(problem: Problem, plan: Plan, state: _State) -> tuple[Basis, Array, Array]:
    """The basis after this cycle's steps, its filled columns, and the products spent."""
    kept = jnp.where(state.cycle == 0, 0, plan.size // plan.block - plan.room).astype(jnp.int32)
    first = jnp.where(state.rebuild, 0, kept)
    Carry = tuple[Basis, tuple[Array, Array]]

    def step(index: Array, carry: Carry) -> Carry:
        basis, source = carry
        position, rebuilding = index * plan.block, index < kept
        block = source[1]
        if plan.filtered:
            degree = jnp.where(rebuilding, 1, state.polynomial.degree)
            polynomial = state.polynomial._replace(degree=degree)
            block = apply_filter(problem.operator, polynomial, *source)
        old = lax.dynamic_slice_in_dim(basis.right, position, plan.block, 1)
        seed = fold(fold(problem.seed, state.cycle + 1), index)
        new = next_columns(problem, basis, position, jnp.where(rebuilding, old, block), seed)
        return store(basis, new, position), select(rebuilding, source, (new.right, new.returned))

    end = kept + state.steps
    basis, _ = lax.fori_loop(first, end, step, (state.basis, state.source))
    products = (end - first) * (1 if problem.hermitian else 2)
    products += state.steps * (state.polynomial.degree - 1)
    return basis, end * plan.block, products * plan.block


def _cycle(problem: Problem, plan: Plan, state: _State) -> _State:
    k = problem.k
    basis, filled, matvecs = _grow(problem, plan, state)
    values, vectors = ritz_pairs(problem, basis, filled, plan.keep)
    residuals = residual_norms(values, vectors)
    norm = jnp.maximum(state.best.norm, jnp.max(jnp.abs(values)))
    direction = side(values[-1], problem.which)
    far = jnp.minimum(state.far, direction * values[-1] - _REACH * residuals[-1])
    far = jnp.zeros_like(far) if plan.replaces_basis else far
    values, residuals = values[:-1], residuals[:-1]
    vectors = jax.tree.map(lambda columns: columns[:, :-1], vectors)

    ratios = residuals / jnp.maximum(
        problem.allowance(values, norm, state.floor), jnp.finfo(norm.dtype).tiny
    )
    excess = jnp.max(ratios[:k])
    # A value just beyond a tie of m copies adds only 1/√m of its lead to the residuals. The next
    # block is made of those residuals, so one more cycle finds it.
    in_large_tie = jnp.abs(values[k - 1] - values[-1]) <= default_tol(norm.dtype) * norm
    converged = (excess <= 1) & (state.met_tol | ~(in_large_tie & plan.filtered))
    left = None if vectors.left is None else vectors.left[:, :k]
    matvecs += state.best.matvecs
    found = Pairs(values[:k], vectors.right[:, :k], left, residuals[:k], converged, norm, matvecs)
    cycle = state.cycle + 1
    active = state.active & ~converged & ~jnp.isnan(excess) & (cycle < problem.max_iter)

    near_floor = jnp.all(residuals[:k] <= problem.allowance(values[:k], norm, _MAX_FLOOR))
    stalled = active & near_floor & (excess > 0.9 * state.excess)

    polynomial = state.polynomial
    if plan.filtered:
        # Within a tie, a high degree can add more rounding error than it removes; low ones clean.
        setback = in_large_tie & (excess > state.excess) & (polynomial.degree > 100)
        limit = jnp.where(setback, 1, polynomial.next_limit)
        polynomial = design_filter(
            values, residuals[:k], ratios[:k], direction * far, limit, active
        )

    return _State(
        basis=store(basis, vectors, 0),
        source=_next_source(plan, k, vectors, residuals, ratios),
        polynomial=polynomial,
        best=select(state.active, found, state.best),
        far=far,
        floor=jnp.where(stalled, jnp.minimum(2 * state.floor, _MAX_FLOOR), state.floor),
        excess=excess,
        met_tol=state.met_tol | (excess <= 1),
        active=active,
        cycle=cycle,
        steps=batch_max(jnp.where(active, _steps_needed(plan, state, excess), 1)),
        rebuild=batch_max(stalled) | (cycle % _REBUILD_EVERY == 0),
    )


def _next_source(
    plan: Plan, k: int, vectors: Basis, residuals: Array, ratios: Array
) -> tuple[Array, Array]:
    """The Ritz vectors to go on from, and their products.

    First come the wanted pairs with the largest residuals, in which rounding matters least, and
    then the first other pairs that have not converged.
    """
    if plan.keep == plan.block:
        return vectors.right, vectors.returned
    rank = jnp.arange(plan.keep, dtype=residuals.dtype)
    urgency = jnp.where(ratios > 1, jnp.where(rank < k, residuals, -rank), -plan.keep - rank)
    chosen = lax.top_k(urgency, plan.block)[1]
    return vectors.right[:, chosen], vectors.returned[:, chosen]


def _steps_needed(plan: Plan, state: _State, excess: Array) -> Array:
    """The blocks that would finish the job if convergence sped up to twice its last rate."""
    rate = 2 * jnp.log(state.excess / excess) / state.steps.astype(excess.dtype)
    # The first cycles are slow while pairs are still being found, so they say little.
    rate = jnp.where(state.cycle < 3, jnp.maximum(rate, 1.5), rate)
    needed = jnp.clip(jnp.ceil(jnp.log(excess) / rate), 1, plan.room)
    return jnp.where(rate > 0, needed, plan.room).astype(jnp.int32)


def _audited(problem: Problem, plan: Plan, before: _State, state: _State) -> _State:
    """`state`, set to go on from any vectors that its converged pairs turn out to lack."""
    best = state.best
    allowance = problem.allowance(best.values, best.norm, state.floor)
    needed = before.active & best.converged
    if problem.start is None:
        needed &= may_hide_copies(best.values, allowance, plan.block, problem)
    seed, margin = fold(~problem.seed, state.cycle), allowance[-1] + rounding_floor(best.norm)
    complete, lacking, matvecs = audit(problem, best, margin, needed, fold(seed, 0))
    block = fill_block(lacking, plan.block, fold(seed, 1))
    return state._replace(
        source=(block, block),
        polynomial=Filter.identity(state.far),
        best=best._replace(converged=best.converged & complete, matvecs=best.matvecs + matvecs),
        active=jnp.any(lacking != 0) & (state.cycle < problem.max_iter),
        steps=jnp.int32(plan.room),
    )
