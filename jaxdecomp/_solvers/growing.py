"""Solvers for a rank that is not known: as many eigenvalues of Aᴴ A as add up to a given energy."""

import dataclasses
import math
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.control import batch_max, repeat
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.costs import CPU
from jaxdecomp._solvers.lanczos import Lanczos, State

_QUIET = (CPU.quiet_cores or (0,))[0]


def count_for(values: Array, energy: Array) -> Array:
    """How many of the descending `values` it takes; one more than there are, if all fall short."""
    return jnp.sum(jnp.cumsum(values) < energy, dtype=jnp.int32) + 1


@dataclasses.dataclass(frozen=True)
class Growing(Lanczos):
    """It converges only the pairs that are needed, and a larger one goes on from its basis."""

    checked: bool = False

    @classmethod
    def up_to(cls, k: int, block: int) -> "Growing":
        keep = block * math.ceil((1.125 * k + 4) / block)
        size = keep + block * max(math.ceil(0.8 * keep / block), 5)
        size = min(size, _QUIET // block * block) if keep + 3 * block <= _QUIET else size
        return cls(block, keep, size, patience=40, stride=size // (8 * block) + 1)

    def resume(self, problem: Hermitian, earlier: State | None) -> tuple[State, Pairs, Array]:
        """Also the rank, or if that is above k, a guess at the least that it can be."""
        problem = dataclasses.replace(problem, operator=problem.operator.prepared())
        k, energy = problem.k, problem.energy
        assert energy is not None

        def lacking(state: State) -> Array:
            return energy - jnp.sum(state.values[:k] + state.residuals[:k])

        def unfinished(state: State) -> Array:
            hopeless = ~self._has_room(state) & (lacking(state) > 0)
            return problem.usable & (state.excess > 1) & ~hopeless & (state.cycle < self.patience)

        first = self._first_state(problem)
        if earlier is not None:
            (rows,), core, rest, *_ = earlier.basis
            basis = first.basis._replace(
                rows=(first.basis.rows[0].at[: len(rows)].set(rows),),
                core=first.basis.core.at[: len(core), : len(core)].set(core),
                rest=rest,
                cleared=None if first.basis.cleared is None else jnp.bool_(False),
            )
            filled, total = batch_max(earlier.filled), batch_max(earlier.total)
            steps = (2 * self.size // 3 - filled) // self.block
            first = first._replace(
                basis=basis, filled=filled, total=total, steps=jnp.maximum(steps, 2)
            )
        state = repeat(unfinished, partial(self._advance, problem), first)
        beyond = jnp.clip(
            lacking(state) / (state.values + state.residuals)[k - 1], 0, problem.lengths[0]
        )
        rank = count_for(state.values[:k], energy)
        rank += jnp.where(rank > k, beyond.astype(jnp.int32), 0)
        return state, self._pairs(problem, state), rank

    def _allowed(self, problem: Problem, values: Array, width: Array) -> Array:
        assert isinstance(problem, Hermitian) and problem.energy is not None
        needed = jnp.arange(problem.k) < batch_max(count_for(values[: problem.k], problem.energy))
        return jnp.where(needed, super()._allowed(problem, values, width), jnp.inf)


@dataclasses.dataclass(frozen=True)
class Known(Solver):
    """The first k of the pairs that the search for the rank has found."""

    def solve(self, problem: Problem) -> Pairs:
        pairs, k = problem.known, problem.k
        assert pairs is not None
        return pairs._replace(
            values=pairs.values[:k],
            vectors=(pairs.vectors[0][:, :k],),
            residuals=pairs.residuals[:k],
            errors=pairs.errors[:k],
            leading=pairs.leading[:k],
            following=jnp.append(pairs.values, pairs.following)[k],
            dropped=None,
        )
