"""The Lanczos recurrence, from each column of a block on its own, in memory of a fixed size.

    βⱼ qⱼ₊₁ = A qⱼ − αⱼ qⱼ − βⱼ₋₁ qⱼ₋₁

The first vectors are kept. Later ones are computed again when a sum needs them. A Q = Q T + β q eᵀ
holds to rounding whether or not Q stays orthogonal (Paige, 1976), and functions of the matrix need
no more. Orthogonality only spares them finding the same outlying values many times.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxdecomp._backend import (
    batch_max,
    branch,
    get_rows,
    loop,
    mapped,
    on_host,
    repeat,
    set_rows,
    when,
    xp,
)
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.products import (
    column_dots,
    column_lengths,
    column_squares,
    everywhere,
    matmul,
    outside_rows,
    reduce_columns,
    squared,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import column_scales, epsilon, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import FLOOR, MAX_FLOOR

SLAB = 32
# Sums over the nodes of T take this many at a time. Its arrays have room for a whole last turn.
NODES_AT_ONCE = 64


class Memory(NamedTuple):
    steps: int  # the most that a run can take
    kept: int  # vectors that stay; a multiple of `slab`
    slab: int  # vectors that a sum takes at a time
    orthogonal: bool  # whether each vector is cleared of those that stay

    @classmethod
    def whole(cls, steps: int) -> "Memory":
        slab = min(steps, SLAB)
        return cls(steps, -(-steps // slab) * slab, slab, True)


class Run(NamedTuple):
    """The last axis of each array is that of the columns. After a breakdown all are zero."""

    alpha: Array
    beta: Array  # β[j] couples vectors j and j + 1
    basis: Array  # the kept vectors, the next one, and a spare place; see `Recurrence.vectors`
    vector: Array  # the next one
    previous: Array
    lengths: Array  # of the start vectors
    depth: Array  # steps so far; common to a batch

    def ended(self, columns: Array) -> "Run":
        """With a breakdown in those `columns`, whose T then stays as it is."""
        last = xp.maximum(self.depth - 1, 0)
        beta = set_rows(self.beta, last, xp.where(columns, 0, get_rows(self.beta, last, 1)))
        return self._replace(beta=beta, vector=xp.where(columns, 0, self.vector))


@pytree
class Recurrence:
    operator: Operator
    eps: Array
    memory: Memory = static()
    locked: Array | None = None  # orthonormal or zero rows, which every vector is cleared of
    has_locked: Any = None  # whether any of those is not zero
    seed: Array | None = None  # if given, a run goes on in a random direction after a breakdown
    slack: Array | None = None  # the relative error that a repeated run may add to a sum

    @classmethod
    def of(cls, problem: Problem, memory: Memory) -> "Recurrence":
        return cls(problem.operator.prepared(), problem.flat_rounding().eps, memory)

    def sharing(self, runs: int) -> "Recurrence":
        """For so many runs in the memory of one, as far as that goes."""
        steps, kept, slab, orthogonal = self.memory
        fewer = max(kept // runs // slab, 4 if orthogonal else 1) * slab if kept < steps else kept
        return dataclasses.replace(self, memory=self.memory._replace(kept=min(fewer, kept)))

    def begin(self, block: Array) -> Run:
        (steps, kept, _, orthogonal), (n, columns) = self.memory, block.shape
        scales = column_scales(block)
        lengths = column_lengths(block / scales)
        vector = block / scales * reciprocal(lengths)
        room, rows = -(-steps // NODES_AT_ONCE) * NODES_AT_ONCE, kept + 2 * (kept < steps)
        alpha, beta = (xp.zeros((room, columns), lengths.dtype) for _ in range(2))
        basis = xp.zeros((columns, rows, n) if orthogonal else (rows, n, columns), block.dtype)
        return Run(
            alpha, beta, basis, vector, xp.zeros_like(vector), lengths * scales.real, xp.int32(0)
        )

    def vectors(self, basis: Array, first: Array | int, count: int) -> Array:
        """As (count, n, columns). To be kept orthogonal, they are stored column by column."""
        if not self.memory.orthogonal:
            return get_rows(basis, first, count)
        return get_rows(basis, first, count, 1).transpose(1, 2, 0)

    def advance(self, run: Run, count: Array | int) -> Run:
        """Up to `count` steps in all."""

        def step(run: Run) -> Run:
            j, place = run.depth, xp.minimum(run.depth, self.memory.kept + 1)
            if self.memory.orthogonal:
                basis = set_rows(run.basis, place, run.vector.T[:, None], 1)
            else:
                basis = set_rows(run.basis, place, run.vector[None])
            behind = xp.where(j > 0, get_rows(run.beta, xp.maximum(j - 1, 0), 1)[0], 0)
            following, *new = self._following(basis, j, run.vector, run.previous, behind)
            alpha, beta = (set_rows(x, j, y[None]) for x, y in zip(run[:2], new, strict=True))
            return Run(alpha, beta, basis, following, run.vector, run.lengths, j + 1)

        return repeat(lambda run: run.depth < count, step, run)

    def unlocked(self, block: Array) -> Array:
        if (locked := self.locked) is None:
            return block
        return branch(self.has_locked, lambda: outside_rows(locked, block), lambda: block)

    def _following(
        self, basis: Array, j: Array, vector: Array, previous: Array, behind: Array
    ) -> tuple[Array, Array, Array]:
        """qⱼ₊₁, αⱼ and βⱼ."""
        rest = self.operator.matmul(vector) - behind * previous
        alpha = column_dots(vector, rest)
        following, beta = self._new_part(basis, j, rest - alpha * vector)
        # Only a step that cancels in full is a breakdown. One that is small beside ‖A‖ still
        # tells of the small values, which a logarithm or an inverse depends on.
        least = float(xp.finfo(beta.dtype).tiny) ** 0.5 / epsilon(beta.dtype)  # squares in range
        broke = beta <= xp.maximum(FLOOR * self.eps * xp.hypot(alpha, behind), least)
        if (seed := self.seed) is None:
            return following * reciprocal(beta, ~broke), alpha, xp.where(broke, 0, beta)

        def restarted() -> Array:
            noise = random_block(fold(seed, j), (len(vector), len(beta)), vector.dtype)
            fresh, lengths = self._new_part(basis, j, noise)
            return xp.where(broke, fresh * reciprocal(lengths), unit)

        unit = following * reciprocal(beta, ~broke)
        return when(xp.any(broke), restarted, unit), alpha, xp.where(broke, 0, beta)

    def _new_part(self, basis: Array, last: Array, block: Array) -> tuple[Array, Array]:
        """It and its lengths."""
        block = self.unlocked(block)
        lengths = xp.sqrt(column_dots(block, block))
        if not self.memory.orthogonal:
            return block, lengths
        State = tuple[Array, Array, Array]

        def one_pass(state: State) -> State:
            block, before, passes = state
            block = self._outside(basis, last, block)
            after = xp.sqrt(column_dots(block, block))
            cancelled = 2 * after < before
            again = batch_max(~everywhere(~cancelled)).astype(xp.int32)
            # What cancels twice lies in the span.
            return block, xp.where(cancelled & (passes > 0), 0, after), passes + 2 - again

        return repeat(lambda state: state[2] < 2, one_pass, (block, lengths, xp.int32(0)))[:2]

    def _outside(self, basis: Array, last: Array, block: Array) -> Array:
        _, kept, slab, _ = self.memory
        last = xp.minimum(last, kept - 1)

        def outside(rows: Array, block: Array) -> Array:
            if block.shape[1] == 1:
                return outside_rows(rows[0], block)
            return mapped(outside_rows)(rows, block.T[..., None])[..., 0].T

        if on_host() or not on_cpu() or kept <= 2 * slab:  # unfilled rows are zero
            return outside(basis[:, : last + 1 if on_host() else kept], block)
        return loop(
            last // slab + 1, lambda i, x: outside(get_rows(basis, i * slab, slab, 1), x), block
        )

    def combined(self, run: Run, weights: Array) -> Array:
        """Σⱼ qⱼ weightsⱼ, from (steps, columns, c) to (n, columns, c), for unit start vectors."""
        steps, kept, slab, orthogonal = self.memory
        weights = xp.pad(weights, ((0, -len(weights) % slab), (0, 0), (0, 0)))

        def part(vectors: Array, index: Array) -> Array:
            factors = get_rows(weights, index * slab, slab)
            if factors.shape[1] > 1 == factors.shape[2] and not orthogonal:  # in one pass
                terms = [vectors[j, ..., None] * factors[j] for j in range(slab)]
                return sum(terms[1:], terms[0])
            by_column = matmul(factors.transpose(1, 2, 0), vectors.transpose(2, 0, 1))
            return by_column.transpose(2, 0, 1)

        def add_kept(index: Array, total: Array) -> Array:
            return total + part(self.vectors(run.basis, index * slab, slab), index)

        dtype, slabs = xp.promote_types(run.basis.dtype, weights.dtype), -(-run.depth // slab)
        total = xp.zeros((*run.vector.shape, weights.shape[2]), dtype)
        total = loop(xp.minimum(slabs, kept // slab), add_kept, total)
        if kept >= steps:
            return total

        def add_repeated(index: Array, state: tuple[_Replay, Array]) -> tuple[_Replay, Array]:
            index = index + kept // slab

            def step(place: Array, old: _Replay) -> _Replay:
                following, _, beta = self._following(run.basis, index * slab + place, *old[:3])
                return _Replay(
                    following, old.vector, beta, set_rows(old.slab, place, old.vector[None])
                )

            again = loop(xp.minimum(run.depth - index * slab, slab), step, state[0])
            return again, state[1] + part(again.slab, index)

        previous, vector = self.vectors(run.basis, kept - 1, 2)
        start = _Replay(
            vector, previous, run.beta[kept - 1], xp.zeros((slab, *vector.shape), vector.dtype)
        )
        again, total = loop(xp.maximum(slabs - kept // slab, 0), add_repeated, (start, total))
        drift = column_squares(xp.where(run.vector == 0, 0, again.vector - run.vector))
        return xp.where(self._has_drifted(drift, weights), xp.nan, total)

    def _has_drifted(self, squares: Array, weights: Array) -> Array:
        """The weights fit the first vectors, and products need not repeat to the last bit."""
        flat = weights.reshape(len(weights), -1)
        sizes, is_late = (
            squared(flat / column_scales(flat)),
            xp.arange(len(flat)) >= self.memory.kept,
        )
        sums = reduce_columns((is_late[:, None] * sizes, sizes), joint=True)
        late, whole = (x.reshape(weights.shape[1:]) for x in sums)
        slack = 4 * MAX_FLOOR * self.eps if self.slack is None else self.slack
        return squares[:, None] * late > slack**2 * whole


class _Replay(NamedTuple):
    vector: Array
    previous: Array
    behind: Array  # the β between them
    slab: Array


def tridiagonalize(problem: Problem, starts: Array, steps: int) -> tuple[Array, Array, Array]:
    """For each column, the diagonal and off-diagonal of Qᴴ A Q, and an orthonormal Q."""
    recurrence = Recurrence.of(problem, Memory.whole(steps))
    recurrence = dataclasses.replace(recurrence, seed=problem.settings.seed(5))
    run = recurrence.advance(recurrence.begin(starts), steps)
    basis = recurrence.vectors(run.basis, 0, steps).T
    return run.alpha[:steps].T + problem.shift, run.beta[: steps - 1].T, basis
