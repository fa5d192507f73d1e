"""The thick-restart loop (Wu and Simon, 2000), which the iterative solvers share.

A cycle grows the basis, takes its Ritz pairs, and keeps the best of them for the next cycle.
Counters that steer the loops are common to a `vmap` batch, which keeps them cheap; each member's
answer is frozen as soon as it has converged.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, repeat, select
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.random import fill_block, fold, random_block
from jaxdecomp._kernels.scaling import epsilon
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Pairs, Problem, Ritz
from jaxdecomp._rounding import FLOOR, MAX_FLOOR, is_steep
from jaxdecomp._solvers.audit import audit, may_lack_values
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.basis import Basis
from jaxdecomp._solvers.chebyshev import Chebyshev
from jaxdecomp._solvers.growth import Progress, Residuals

# A cycle that leaves more than this share of a residual near the floor has stalled.
_STALLED = 0.9
# One polish of the Ritz pairs gains at least this factor.
_POLISH_GAIN = 1e3


class _State(NamedTuple):
    basis: Basis
    source: tuple[Array, Array]  # a block and its image, from which the next block comes
    memory: Any  # the growth's
    best: Pairs
    allowed: Array  # the residual of each wanted pair, roughly: `Rounding.excess` goes by rows
    width: Array  # of the spectrum, as far as it has been seen
    unwanted: Array  # the size of the least wanted value that has been seen
    floor: Array
    excess: Array  # the largest ratio of a wanted pair's residual to what it may be
    doubtful: Array  # whether converged pairs may lack a value
    active: Array
    # Common to the batch:
    cycle: Array
    steps: Array  # blocks to add in the next cycle
    rebuild: Array


@dataclasses.dataclass(frozen=True)
class Krylov(Solver):
    """`keep` and `size` are multiples of `block`. If all are equal, it is subspace iteration."""

    block: int
    keep: int  # columns that survive a restart
    size: int  # columns of the basis
    growth: Residuals = Residuals()
    # Search for missed values. A random block of k or more columns misses none at one end.
    audited: bool = True
    # With a fallback behind it, give up after this many cycles, or on pairs too soft to reach.
    patience: int | None = None
    first_floor: float = FLOOR
    # Each restart rounds the kept columns again, so their products are taken afresh this often.
    rebuild_every: int = 8

    @property
    def _room(self) -> int:
        """Blocks to add per cycle."""
        return max((self.size - self.keep) // self.block, 1)

    def solve(self, problem: Problem) -> Pairs:
        def solve_with(operator: Operator) -> Pairs:
            return self._solve(dataclasses.replace(problem, operator=operator))

        operator = problem.operator.prepared()
        # A filter is worth compiling twice where a branch in each product would stall the host.
        settles = isinstance(self.growth, Chebyshev) and not on_cpu()
        return operator.settled(solve_with) if settles else solve_with(operator)

    def _solve(self, problem: Problem) -> Pairs:
        first = self._first_state(problem)

        def converge(state: _State) -> _State:
            return repeat(lambda s: s.active, lambda s: self._cycle(problem, s), state)

        def converge_and_audit(before: _State) -> _State:
            state = converge(before)
            needed = before.active & state.best.converged
            needed &= state.doubtful | (problem.start is not None or self.growth.may_hide_values)
            return self._audited(problem, state._replace(memory=first.memory), needed)

        if not self.audited:
            return converge(first).best
        return repeat(lambda s: s.active, converge_and_audit, first).best

    def _first_state(self, problem: Problem) -> _State:
        basis, k = Basis.empty(problem, self.size), problem.k
        seed, zero, no = problem.settings.seed(4), jnp.zeros_like(problem.shift), jnp.bool_(False)
        if problem.start is None:
            block = random_block(seed, (problem.lengths[0], self.block), problem.operator.dtype)
            steps = self.size // self.block
            if self.size == self.block:  # a power step makes the first Ritz values worth having
                block = problem.operator.matmul(block)
        else:
            block, steps = fill_block(problem.start, self.block, seed), self.keep // self.block
        kept = Ritz(jnp.zeros(self.size, zero.dtype), *basis[:2], basis.duals).take(
            slice(self.keep)
        )
        zeros, count = kept.values[:k], jnp.int32(0)
        vectors, rounding = kept.take(slice(k)).vectors, problem.flat_rounding()
        best = Pairs(
            zeros, vectors, zeros, zeros, zero, zero, rounding, no, zeros != 0, count, count
        )
        return _State(
            basis=basis,
            source=(block, block),
            memory=self.growth.begin(problem, Progress(kept, kept, best, zeros, no, no)),
            best=best,
            allowed=zeros + 1,
            width=zero,
            unwanted=zero,
            floor=zero + self.first_floor,
            excess=1 / (problem.settings.tol + rounding.floor_unit(FLOOR)),
            doubtful=no,
            active=problem.usable,
            cycle=count,
            steps=jnp.int32(steps),
            rebuild=no,
        )

    def _grow(self, problem: Problem, state: _State) -> tuple[Basis, Array, Array]:
        """The basis after this cycle's steps, its filled columns, and the products spent."""
        kept = jnp.where(state.cycle == 0, 0, self.size // self.block - self._room)
        kept = kept.astype(jnp.int32)
        Carry = tuple[Basis, tuple[Array, Array], Array]

        def step(index: Array, carry: Carry) -> Carry:
            basis, source, products = carry
            position, rebuilding = index * self.block, index < kept
            block, spent = self.growth.propose(problem, state.memory, *source, ~rebuilding)
            old = lax.dynamic_slice_in_dim(basis.vectors[0], position, self.block, 1)
            seed = fold(fold(problem.settings.seed(5), state.cycle), index)
            new = basis.extension(problem, position, jnp.where(rebuilding, old, block), seed)
            # A basis that keeps one block goes on from that block, with its fresh products.
            stays = rebuilding & (self.keep > self.block)
            source = select(stays, source, (new.vectors[0], new.images[0]))
            return basis.store(new, position), source, products + spent + len(problem.lengths)

        first, end = jnp.where(state.rebuild, 0, kept), kept + state.steps
        basis, _, products = lax.fori_loop(first, end, step, (*state[:2], jnp.int32(0)))
        return basis, end * self.block, products * self.block

    def _cycle(self, problem: Problem, state: _State) -> _State:
        k, wanted = problem.k, slice(problem.k)
        basis, filled, matvecs = self._grow(problem, state)
        ritz, ancestry, width = basis.ritz(problem, filled, self.keep, _polishes(state))
        width, farthest = jnp.maximum(state.width, width), ritz.take(slice(-1, None))
        rounding = problem.refined(state.best.rounding, ritz.values, ritz.vectors, ritz.values[:k])
        errors = problem.errors(rounding, ritz.values, ritz.vectors)
        order = jnp.argsort(-problem.merit(ritz.values, errors)[:-1])
        kept, errors, ancestry = ritz.take(order), errors[order], ancestry[order]

        tolerances = problem.tolerances(kept.values, width)
        sizes = problem.sizes(rounding, kept.values, kept.vectors)

        def allowance(floor: Array | float) -> Array:
            return (tolerances + rounding.floor_unit(floor) * sizes)[:k]

        allowed = allowance(jnp.maximum(state.floor, FLOOR))
        ratios = problem.excess(rounding, kept, tolerances, state.floor)
        excess, residuals = jnp.max(ratios[:k]), kept.residual_norms
        # Images that were summed from far larger ones must be taken again before they are believed.
        stale = jnp.any(epsilon(width.dtype) * ancestry[:k] > allowed)
        cycle = state.cycle + 1
        found = Pairs(
            *kept.take(wanted)[:2],
            residuals[:k],
            errors[:k],
            following=jnp.append(kept.values, jnp.nan)[k],
            width=width,
            rounding=rounding,
            converged=(excess <= 1) & ~stale,
            leading=state.best.leading,
            matvecs=state.best.matvecs + matvecs,
            cycles=cycle,
        )
        progress = Progress(kept, farthest, found, ratios[:k], excess > state.excess, state.active)
        memory, trusted = self.growth.review(problem, state.memory, progress)
        found = found._replace(converged=found.converged & trusted)

        near_floor = jnp.all(ratios[:k] * allowance(state.floor) <= allowance(MAX_FLOOR))
        stalled = near_floor & (excess > _STALLED * state.excess)
        active = state.active & ~found.converged & ~jnp.isnan(excess)
        active &= cycle < problem.settings.max_iter
        unwanted = jnp.maximum(state.unwanted, jnp.abs(farthest.values[0]))
        if self.patience is not None:
            # Large values at the wanted end are deflated as they converge. Others stay in the way.
            one_end = problem.target.which != "magnitude" and len(problem.lengths) == 1
            one_end = one_end and not self.growth.reaches_soft_pairs
            too_soft = one_end & is_steep(unwanted, sizes[k - 1] + jnp.abs(kept.values[k - 1]))
            active &= (cycle < self.patience) & ~(too_soft & (cycle > 3))
        return _State(
            basis=basis.store(Basis(kept.vectors, kept.images, ancestry[None], kept.duals), 0),
            source=self._next_source(k, kept, residuals, ratios),
            memory=memory,
            best=select(state.active, found, state.best),
            allowed=select(state.active, allowed, state.allowed),
            width=width,
            unwanted=unwanted,
            floor=jnp.where(stalled, jnp.minimum(2 * state.floor, MAX_FLOOR), state.floor),
            excess=excess,
            doubtful=select(
                state.active,
                may_lack_values(problem, kept.values, allowed, self.block),
                state.doubtful,
            ),
            active=active,
            cycle=cycle,
            steps=batch_max(jnp.where(active, self._steps_needed(state, excess), 1)),
            rebuild=batch_max(active & (stalled | stale)) | (cycle % self.rebuild_every == 0),
        )

    def _next_source(
        self, k: int, kept: Ritz, residuals: Array, ratios: Array
    ) -> tuple[Array, Array]:
        """The Ritz vectors to go on from, and their images.

        First come the wanted pairs with the largest residuals, in which rounding matters least,
        and then the first other pairs that have not converged.
        """
        if self.keep > self.block:
            rank = jnp.arange(self.keep, dtype=residuals.dtype)
            unconverged = jnp.where(rank < k, residuals, -rank)
            urgency = jnp.where(ratios > 1, unconverged, -self.keep - rank)
            kept = kept.take(lax.top_k(urgency, self.block)[1])
        return kept.vectors[0], kept.images[0]

    def _steps_needed(self, state: _State, excess: Array) -> Array:
        """The blocks that would finish the job if convergence sped up to twice its last rate."""
        rate = 2 * jnp.log(state.excess / excess) / state.steps.astype(excess.dtype)
        # The first cycles are slow while pairs are still being found, so they say little.
        rate = jnp.where(state.cycle < 3, jnp.maximum(rate, 1.5), rate)
        needed = jnp.clip(jnp.ceil(jnp.log(excess) / rate), 1, self._room)
        return jnp.where(rate > 0, needed, self._room).astype(jnp.int32)

    def _audited(self, problem: Problem, state: _State, needed: Array) -> _State:
        """`state`, set to go on from any vectors that its converged pairs turn out to lack."""
        best, seed = state.best, fold(problem.settings.seed(6), state.cycle)
        margin = state.allowed[-1] + FLOOR * best.errors[-1]
        complete, lacking, matvecs = audit(problem, best, margin, needed, fold(seed, 0))
        block = fill_block(lacking, self.block, fold(seed, 1))
        return state._replace(
            source=(block, block),
            best=best._replace(converged=best.converged & complete, matvecs=best.matvecs + matvecs),
            active=jnp.any(lacking != 0) & (state.cycle < problem.settings.max_iter),
            steps=jnp.int32(self._room),
            rebuild=jnp.bool_(False),
        )


def _polishes(state: _State) -> Array:
    """How often the Ritz pairs must be polished, to be as accurate as the softest wanted one."""
    norm = jnp.maximum(state.best.rounding.norm, state.width / 2)
    shortfall = epsilon(norm.dtype) * norm / jnp.min(state.allowed)
    passes = jnp.ceil(jnp.log(shortfall) / math.log(_POLISH_GAIN))
    return jnp.where(state.active & (shortfall > 1), jnp.minimum(passes, 8), 0).astype(jnp.int32)
