"""Plain thick-restart Lanczos, or Golub–Kahan: the quick way, which suffices for most matrices.

`Krylov` stores every product, so that it can measure residuals and go on from any block. This loop
trusts the recurrence instead, which halves the memory and most of the work beside the products. It
measures its pairs once, at the end, and leaves any doubt to a fallback.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, repeat
from jaxdecomp._kernels.orthonormal import orthonormalize
from jaxdecomp._kernels.products import (
    adjoint,
    along_rows,
    column_dots,
    from_rows,
    inner,
    matmul,
    outside_rows,
)
from jaxdecomp._kernels.random import fill_block, fold, random_block
from jaxdecomp._problems.base import Pairs, Problem, Ritz
from jaxdecomp._rounding import FLOOR, ONE_CHECK_FLOOR, Sides
from jaxdecomp._solvers.audit import audit, may_lack_values
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.basis import small_pairs

# The recurrence aims at this share of `tol`, and leaves the rest to rounding.
_TOL_SHARE = 0.8
# A value a few `tol` beyond the last hides if the start vectors barely touch it. One or two vectors
# do that far more often than four, so they go on to these shares.
_NARROW_SHARES = {1: 0.01, 2: 0.1}

_LARGE_BASIS = 2**18


class RowBasis(NamedTuple):
    rows: Sides  # the vectors, each contiguous in memory; unfilled ones are zero
    core: Array
    rest: Array  # the part of the last products that lies outside the basis
    cleared: Array | None  # whether it does so to rounding, and needs no second projection
    coupling: Array | None = None  # for Arnoldi, with A Q = Q core + rest · coupling


class State(NamedTuple):
    basis: RowBasis
    values: Array
    turns: Sides
    residuals: Array  # by the recurrence
    width: Array
    excess: Array
    # Common to the batch:
    filled: Array
    steps: Array  # blocks to add before the next test
    total: Array  # blocks so far
    cycle: Array
    extra: Any = None  # a subclass's own


@dataclasses.dataclass(frozen=True)
class Lanczos(Solver):
    """`keep` and `size` are multiples of `block`."""

    block: int
    keep: int  # columns that survive a restart
    size: int
    patience: int  # the most cycles
    stride: int = 1  # the fewest steps between two tests, each of which decomposes the core
    audited: bool = False  # settle a doubt about missed copies, instead of giving up
    checked: bool = True  # false where the caller measures the residuals
    refines: bool = False  # go on from `problem.start`, which must lead

    def solve(self, problem: Problem) -> Pairs:
        problem = dataclasses.replace(problem, operator=problem.operator.prepared())
        return self._pairs(problem, self._converged(problem))

    def _converged(self, problem: Problem) -> State:
        cycles = jnp.minimum(problem.settings.max_iter, self.patience)

        def unfinished(state: State) -> Array:
            has_room = self._has_room(state) | (state.cycle < cycles)
            return problem.usable & (state.excess > 1) & has_room

        return repeat(unfinished, partial(self._advance, problem), self._first_state(problem))

    def spanned(self, problem: Problem) -> RowBasis:
        """A full basis, with no test and no restart."""
        first = self._first_state(problem)._replace(steps=jnp.int32(self.size // self.block))
        return self._grown(problem, first)[0]

    def _first_state(self, problem: Problem) -> State:
        dtype, seed, zero = problem.operator.dtype, problem.settings.seed(4), 0 * problem.shift
        block = random_block(seed, (problem.lengths[0], self.block), dtype)
        if self.refines and problem.start is not None:
            block = fill_block(problem.start, self.block, seed)
        # Zeros that wait for the survey, so that its memory is free again before theirs is taken.
        empty = (0 * problem.survey.noise).astype(dtype)
        rows = tuple(jnp.full((self.size, length), empty) for length in problem.lengths)
        core, none = jnp.zeros((self.size, self.size), dtype), jnp.zeros(self.keep + 1, zero.dtype)
        first = min(self.keep // self.block + (0 if self.refines else 2), self.size // self.block)
        return State(
            RowBasis(rows, core, block, jnp.bool_(True) if self._is_local(problem) else None),
            values=none,
            turns=(core[:, : self.keep + 1],) * len(rows),
            residuals=none,
            width=zero,
            excess=1 / (problem.settings.tol + problem.flat_rounding().eps),
            filled=jnp.int32(0),
            steps=jnp.int32(first),
            total=jnp.int32(0),
            cycle=jnp.int32(1),
        )

    def _restarted(self, problem: Problem, state: State, basis: RowBasis) -> RowBasis:
        padding = 0, self.size - self.keep
        rows = tuple(
            old.at[: self.keep].set(from_rows(old, turn[:, : self.keep]).T).at[self.keep :].set(0)
            for old, turn in zip(basis.rows, state.turns, strict=True)
        )
        core = jnp.diag(jnp.pad(state.values[: self.keep], padding)).astype(basis.core.dtype)
        return basis._replace(rows=rows, core=core)

    def _is_local(self, problem: Problem) -> bool:
        """Whether the basis is so large that a pass over it costs more than a few small kernels."""
        large = self.size * problem.lengths[0] >= _LARGE_BASIS
        return large and len(problem.lengths) == 1

    def _grown(self, problem: Problem, state: State) -> tuple[RowBasis, Array, Array, Array]:
        """The basis after the next steps, its filled columns, those steps, and its restarts."""
        # A loop of no or one pass, since a branch would copy the basis.
        full = (state.filled == self.size).astype(jnp.int32)
        basis = lax.fori_loop(
            0, full, lambda _, basis: self._restarted(problem, state, basis), state.basis
        )
        start = jnp.where(full, self.keep, state.filled)
        steps = jnp.minimum(state.steps, (self.size - start) // self.block)

        def step(index: Array, basis: RowBasis) -> RowBasis:
            new_part = [
                partial(orthonormalize, project=partial(outside_rows, rows), cleared=basis.cleared)
                for rows in basis.rows
            ]
            seed = fold(problem.settings.seed(5), state.total + index)
            return self._with(
                basis, start + index * self.block, *problem.extend(new_part, basis.rest, seed)
            )

        return lax.fori_loop(0, steps, step, basis), start + steps * self.block, steps, full

    def _has_room(self, state: State) -> Array:
        """Whether the present cycle can go on."""
        return state.filled < self.size

    def _is_sound(self, filled: Array, turns: Sides) -> Array:
        return jnp.bool_(True)

    def _with(self, basis: RowBasis, position: Array, vectors: Sides, images: Sides) -> RowBasis:
        rows = tuple(
            lax.dynamic_update_slice_in_dim(old, new.T, position, 0)
            for old, new in zip(basis.rows, vectors, strict=True)
        )
        if len(rows) == 2:
            column, rest, cleared = (
                along_rows(rows[-1], images[-1]),
                outside_rows(rows[0], images[0]),
                None,
            )
        elif basis.cleared is None:
            column = along_rows(rows[0], images[0])
            rest, cleared = images[0] - from_rows(rows[0], column), None
        else:
            column, rest, cleared = _by_recurrence(rows[0], position, images[0])
        core = lax.dynamic_update_slice_in_dim(basis.core, column, position, 1)
        if len(rows) == 1:
            core = lax.dynamic_update_slice_in_dim(core, adjoint(column), position, 0)
        return RowBasis(rows, core, rest, cleared)

    def _tested(self, problem: Problem, state: State, basis: RowBasis, filled: Array) -> State:
        """`state`, with the Ritz pairs of the `basis` and how far they are from converged."""
        values, turns, width = small_pairs(problem, basis.core, filled, self.keep)
        last = lax.dynamic_slice_in_dim(turns[-1], filled - self.block, self.block)
        squares = jnp.sum(last.conj() * matmul(inner(basis.rest, basis.rest), last), axis=0)
        residuals, width = jnp.sqrt(jnp.abs(squares)), jnp.maximum(width, state.width)
        excess = jnp.max(residuals[: problem.k] / self._allowed(problem, values, width))
        excess = jnp.where(self._is_sound(filled, turns), excess, jnp.nan)
        return state._replace(
            values=values, turns=turns, residuals=residuals, width=width, excess=excess
        )

    def _advance(self, problem: Problem, state: State) -> State:
        basis, filled, steps, full = self._grown(problem, state)
        tested = self._tested(problem, state, basis, filled)
        excess = tested.excess
        # Convergence speeds up as it goes, so aim at little more than half of the way.
        rate = 1.6 * jnp.log(state.excess / excess) / steps.astype(excess.dtype)
        needed = jnp.where(rate > 0, jnp.minimum(jnp.log(excess) / rate, self.size), self.size)
        needed = jnp.maximum(jnp.where(excess > 1, jnp.ceil(needed), 0), self.stride)
        return tested._replace(
            basis=basis,
            filled=filled,
            steps=batch_max(needed.astype(jnp.int32)),
            total=state.total + steps,
            cycle=state.cycle + full,
        )

    def _allowed(self, problem: Problem, values: Array, width: Array) -> Array:
        noise = problem.flat_rounding().eps * jnp.maximum(jnp.abs(values[0]), jnp.abs(values[-1]))
        share = _NARROW_SHARES.get(self.block, _TOL_SHARE)
        allowed = share * (problem.tolerances(values[: problem.k], width) + noise / FLOOR)
        return jnp.maximum(allowed, jnp.finfo(values.dtype).tiny)

    def _pairs(self, problem: Problem, state: State) -> Pairs:
        k, sides = problem.k, len(problem.lengths)
        factors = zip(state.basis.rows, state.turns, strict=True)
        vectors = tuple(from_rows(rows, turn[:, :k]) for rows, turn in factors)
        values, residuals, met = state.values[:k], state.residuals[:k], state.excess <= 1
        norm = jnp.max(jnp.abs(state.values))
        rounding = problem.flat_rounding()._replace(level=norm, norm=norm)
        allowed = problem.tolerances(values, state.width) + FLOOR * rounding.eps * norm
        complete = ~may_lack_values(problem, state.values, allowed, self.block)
        if self.checked:
            ritz = Ritz(values, vectors, problem.images(vectors)).sharpened()
            ritz = ritz.take(jnp.argsort(-problem.merit(ritz.values, rounding.eps * norm)))
            values, vectors = ritz[:2]
            rounding = problem.refined(rounding._replace(level=0 * norm), values, vectors, values)
            rounding = rounding._replace(level=jnp.where(rounding.measured, rounding.level, norm))
            tolerances = problem.tolerances(values, state.width)
            met = jnp.all(
                rounding.excess(ritz.residuals, vectors, tolerances, ONE_CHECK_FLOOR) <= 1
            )
            met, residuals = met & ~jnp.isnan(state.excess), ritz.residual_norms
        pairs = Pairs(
            values,
            vectors,
            residuals,
            problem.errors(rounding, values, vectors),
            following=state.values[k],
            width=state.width,
            rounding=rounding,
            converged=met & complete,
            leading=jnp.full(k, met & complete),
            matvecs=sides * (state.total * self.block + k * self.checked),
            cycles=state.cycle,
        )
        if not self.audited:
            return pairs
        margin, needed = allowed[-1] + FLOOR * pairs.errors[-1], met & ~complete
        cleared, _, matvecs = audit(problem, pairs, margin, needed, problem.settings.seed(6))
        return pairs._replace(converged=met & cleared, matvecs=pairs.matvecs + matvecs)


def _by_recurrence(rows: Array, position: Array, image: Array) -> tuple[Array, Array, Array]:
    """Qᴴ image, the rest of it, and whether that is clear of Q.

    Most of an image lies along the last two blocks. Once that is gone, the projection on the whole
    basis cancels little, and so need not be repeated.
    """
    width = image.shape[1]
    first = jnp.maximum(position - width, 0)
    last_two = lax.dynamic_slice_in_dim(rows, first, 2 * width)
    near = along_rows(last_two, image)
    image -= from_rows(last_two, near)
    far = along_rows(rows, image)
    rest = image - from_rows(rows, far)
    column = far + lax.dynamic_update_slice_in_dim(jnp.zeros_like(far), near, first, 0)
    return column, rest, jnp.all(column_dots(far, far) < column_dots(rest, rest))
