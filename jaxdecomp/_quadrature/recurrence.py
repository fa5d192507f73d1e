"""The Lanczos recurrence, from each column of a block on its own, in memory of a fixed size.

The first vectors are kept. Later ones pass through a ring, and are computed again when a sum needs
them. A Q = Q T + β q eᵀ holds to rounding whether or not Q stays orthogonal, and functions of the
matrix need no more. Orthogonality only spares them finding the same outlying values many times.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import batch_max, when
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.products import (
    HIGHEST,
    column_dots,
    column_norms,
    outside_rows,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import column_scales, epsilon, power_of_two, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import FLOOR, MAX_FLOOR

SLAB = 32


class Memory(NamedTuple):
    steps: int  # the most that a run can take
    kept: int  # vectors that stay
    ring: int  # vectors that pass through; `kept` is a multiple of it, or of `SLAB` if this is 0
    orthogonal: bool  # whether each vector is cleared of those that stay

    @property
    def slab(self) -> int:
        return self.ring or min(self.kept, SLAB)

    @classmethod
    def whole(cls, steps: int) -> "Memory":
        return cls(steps, steps if steps < SLAB else -(-steps // SLAB) * SLAB, 0, True)


class Run(NamedTuple):
    """The last axis of each array is that of the columns. After a breakdown all are zero."""

    alpha: Array
    beta: Array  # β[j] couples vectors j and j + 1
    basis: Array  # kept + ring vectors; see `Recurrence.vectors`
    vector: Array  # the next one
    previous: Array
    lengths: Array  # of the start vectors
    depth: Array  # steps so far; common to a batch


@pytree
class Recurrence:
    operator: Operator
    eps: Array
    memory: Memory = static()
    locked: Array | None = None  # orthonormal or zero rows, which every vector is cleared of
    seed: Array | None = None  # if given, a run goes on in a random direction after a breakdown
    slack: Array | None = None  # the relative error that a repeated run may add to a sum

    @classmethod
    def of(cls, problem: Problem, memory: Memory) -> "Recurrence":
        return cls(problem.operator.prepared(), problem.flat_rounding().eps, memory)

    def sharing(self, runs: int) -> "Recurrence":
        """For so many runs in the memory of one, as far as that goes."""
        steps, kept, ring, orthogonal = self.memory
        kept = max(kept // runs // ring, 4 if orthogonal else 1) * ring if ring else kept
        return dataclasses.replace(
            self, memory=self.memory._replace(kept=min(kept, self.memory.kept))
        )

    def begin(self, block: Array) -> Run:
        scales = column_scales(block)
        lengths = column_norms(block / scales)
        vector = block / scales * reciprocal(lengths).astype(block.dtype)
        zeros = jnp.zeros((self.memory.steps, block.shape[1]), lengths.dtype)
        basis = jnp.zeros((self.memory.kept + self.memory.ring, *block.shape), block.dtype)
        basis = basis.transpose(2, 0, 1) if self.memory.orthogonal else basis
        lengths *= scales.real
        return Run(zeros, zeros, basis, vector, jnp.zeros_like(vector), lengths, jnp.int32(0))

    def vectors(self, basis: Array, first: Array | int, count: int) -> Array:
        """As (count, n, columns). To be kept orthogonal, they are stored column by column."""
        if not self.memory.orthogonal:
            return lax.dynamic_slice_in_dim(basis, first, count)
        return lax.dynamic_slice_in_dim(basis, first, count, 1).transpose(1, 2, 0)

    def advance(self, run: Run, count: Array | int) -> Run:
        """Up to `count` steps in all."""
        if isinstance(count, int):
            return lax.fori_loop(0, count, lambda _, run: self._step(run), run)
        return lax.while_loop(lambda run: run.depth < count, self._step, run)

    def unlocked(self, block: Array) -> Array:
        locked = self.locked
        if locked is None:
            return block
        return lax.cond(
            batch_max(jnp.any(locked[0] != 0)), lambda: outside_rows(locked, block), lambda: block
        )

    def _step(self, run: Run) -> Run:
        (_, kept, ring, orthogonal), j, vector = self.memory, run.depth, run.vector
        place = jnp.where(j < kept, j, kept + j % max(ring, 1))
        basis = lax.dynamic_update_index_in_dim(
            run.basis, vector.T if orthogonal else vector, place, int(orthogonal)
        )
        behind = jnp.where(j > 0, run.beta[jnp.maximum(j - 1, 0)], 0)
        rest = self.operator.matmul(vector) - behind * run.previous
        alpha = column_dots(vector, rest)
        following, beta = self._new_part(basis, j, rest - alpha * vector)

        # Only a step that cancels in full is a breakdown. One that is small beside ‖A‖ still
        # tells of the small values, which a logarithm or an inverse depends on.
        least = float(jnp.finfo(beta.dtype).tiny) ** 0.5 / epsilon(
            beta.dtype
        )  # squares stay in range
        broke = beta <= jnp.maximum(FLOOR * self.eps * jnp.hypot(alpha, behind), least)
        beta, instead = jnp.where(broke, 0, beta), jnp.zeros_like(vector)
        if self.seed is not None:
            noise = random_block(fold(self.seed, j), (len(vector), len(beta)), vector.dtype)
            instead = when(jnp.any(broke), lambda: self._new_part(basis, j, noise)[0], instead)
        following = jnp.where(broke, instead, following)
        alpha, beta = run.alpha.at[j].set(alpha), run.beta.at[j].set(beta)
        return Run(alpha, beta, basis, following, vector, run.lengths, j + 1)

    def _new_part(self, basis: Array, last: Array, block: Array) -> tuple[Array, Array]:
        """Unit columns, and their lengths before that."""
        block = self.unlocked(block)
        lengths = column_norms(block)
        if self.memory.orthogonal:
            State = tuple[Array, Array, Array]

            def one_pass(state: State) -> State:
                cleared = self._outside(basis, last, state[0])
                after = column_norms(cleared)
                cancelled = 2 * after < state[1]
                # What cancels twice lies in the span.
                after = jnp.where(cancelled & (state[2] > 0), 0, after)
                return cleared, after, state[2] + jnp.where(batch_max(jnp.any(cancelled)), 1, 2)

            start = block, lengths, jnp.int32(0)
            block, lengths, _ = lax.while_loop(lambda state: state[2] < 2, one_pass, start)
        return block * reciprocal(lengths).astype(block.dtype), lengths

    def _outside(self, basis: Array, last: Array, block: Array) -> Array:
        kept, slab = self.memory.kept, self.memory.slab

        def outside(rows: Array, block: Array) -> Array:
            if block.shape[1] == 1:
                return outside_rows(rows[0], block)
            return jax.vmap(outside_rows)(rows, block.T[..., None])[..., 0].T

        def outside_slab(index: Array, block: Array) -> Array:
            return outside(lax.dynamic_slice_in_dim(basis, index * slab, slab, 1), block)

        if not on_cpu() or kept <= 2 * slab:  # unfilled rows are zero
            return outside(basis[:, :kept], block)
        return lax.fori_loop(0, jnp.minimum(last, kept - 1) // slab + 1, outside_slab, block)

    def combined(self, run: Run, weights: Array) -> Array:
        """Σⱼ qⱼ weightsⱼ, from (steps, columns, c) to (n, columns, c), for unit start vectors."""
        (steps, kept, ring, _), slab = self.memory, self.memory.slab
        weights = jnp.pad(weights, ((0, -steps % slab), (0, 0), (0, 0)))

        def part(basis: Array, place: Array | int, first: Array) -> Array:
            factors = lax.dynamic_slice_in_dim(weights, first, slab)
            if factors.shape[1] > 1 == factors.shape[2] and not self.memory.orthogonal:  # one pass
                terms = [basis[place + j, ..., None] * factors[j] for j in range(slab)]
                return sum(terms[1:], terms[0])
            rows = self.vectors(basis, place, slab)
            return jnp.einsum("jnp,jpc->npc", rows, factors, precision=HIGHEST)

        def add_kept(index: Array, total: Array) -> Array:
            return total + part(run.basis, index * slab, index * slab)

        def add_repeated(index: Array, state: tuple[Run, Array]) -> tuple[Run, Array]:
            again = self.advance(state[0], jnp.minimum((index + 1) * slab, run.depth))
            return again, state[1] + part(again.basis, kept, index * slab)

        def add_rest(total: Array) -> Array:
            previous, vector = self.vectors(run.basis, kept - 2, 2)
            again = run._replace(vector=vector, previous=previous, depth=jnp.int32(kept - 1))
            again, total = lax.fori_loop(kept // slab, slabs, add_repeated, (again, total))
            # The weights fit the first vectors, and products need not repeat to the last bit.
            drift, sizes = (
                column_norms(again.vector - run.vector),
                jnp.abs(weights / power_of_two(jnp.max(jnp.abs(weights)))),
            )
            late, whole = (jnp.linalg.norm(x, axis=(0, 2)) for x in (sizes[kept:], sizes))
            slack = 4 * MAX_FLOOR * self.eps if self.slack is None else self.slack
            return jnp.where((drift * late <= slack * whole)[:, None], total, jnp.nan)

        dtype, slabs = jnp.promote_types(run.basis.dtype, weights.dtype), -(-run.depth // slab)
        total = jnp.zeros((*run.vector.shape, weights.shape[2]), dtype)
        total = lax.fori_loop(0, jnp.minimum(slabs, kept // slab), add_kept, total)
        return lax.cond(run.depth > kept, add_rest, lambda x: x, total) if ring else total


def tridiagonalize(problem: Problem, starts: Array, steps: int) -> tuple[Array, Array, Array]:
    """For each column, the diagonal and off-diagonal of Qᴴ A Q, and an orthonormal Q."""
    recurrence = Recurrence.of(problem, Memory.whole(steps))
    recurrence = dataclasses.replace(recurrence, seed=problem.settings.seed(5))
    run = recurrence.advance(recurrence.begin(starts), steps)
    return run.alpha.T + problem.shift, run.beta[:-1].T, recurrence.vectors(run.basis, 0, steps).T
