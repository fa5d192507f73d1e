"""Lanczos for an accelerator, whose host must wait at each test. Here a cycle holds none."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._kernels.orthonormal import attempt
from jaxdecomp._kernels.products import is_orthonormal, outside_rows
from jaxdecomp._kernels.random import fold
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import MAX_FLOOR, Sides
from jaxdecomp._solvers.lanczos import Lanczos, RowBasis, State


@dataclasses.dataclass(frozen=True)
class Unbroken(Lanczos):
    """For eigenpairs. A cycle is a fixed number of steps, each with one orthonormalising pass.

    Where that pass is not enough, the step adds nothing, and the next one takes its block again.
    """

    def _grown(self, problem: Problem, state: State) -> tuple[RowBasis, Array, Array, Array]:
        Carry = tuple[RowBasis, Array, Array, Array]

        def step(index: Array, carry: Carry) -> Carry:
            old, filled, block, again = carry
            seed = fold(problem.settings.seed(5), state.total + index)
            block, rough = attempt(block, seed, partial(outside_rows, old.rows[0]), again)
            rough = batch_max(rough & problem.usable)
            vectors = (jnp.where(rough, 0, block),)
            new = self._with(old, filled, vectors, problem.images(vectors))
            basis = new._replace(rest=jnp.where(rough, old.rest, new.rest))
            return (
                basis,
                jnp.where(rough, filled, filled + self.block),
                jnp.where(rough, block, new.rest),
                rough,
            )

        restarts, steps = (
            (state.total > 0).astype(jnp.int32),
            np.int32((self.size - self.keep) // self.block),
        )
        start = (
            self._restarted(problem, state, state.basis),
            restarts * self.keep,
            state.basis.rest,
            jnp.bool_(False),
        )
        basis, filled, _, _ = lax.fori_loop(np.int32(0), steps, step, start)
        return basis, filled, jnp.int32(steps), restarts

    def _has_room(self, state: State) -> Array:
        return state.total == 0

    def _is_local(self, problem: Problem) -> bool:
        return False

    def _is_sound(self, filled: Array, turns: Sides) -> Array:
        """The recurrence would not show a library's errors, or a cycle that added nothing."""
        return (filled > self.keep) & is_orthonormal(turns[0][:, :-1], MAX_FLOOR)
