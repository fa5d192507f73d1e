"""Thick-restart Arnoldi, for matrices that are not Hermitian.

A small residual does not make a value accurate. Its condition number does, which takes the left
vector. So a second, shorter run on Aᴴ follows the first.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import loop, repeat, set_rows
from jaxdecomp._linalg.general import invariant_basis, inverse, ranked_eig, untied
from jaxdecomp._linalg.orthonormal import reorthogonalize, until_smooth
from jaxdecomp._linalg.products import (
    along_rows,
    column_dots,
    column_norms,
    from_rows,
    inner,
    matmul,
    outside_rows,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._operators.views import in_parts
from jaxdecomp._problems.base import Pairs
from jaxdecomp._problems.general import ILL_CONDITIONED, General, value_errors
from jaxdecomp._rounding import CROWDED, FLOOR, MAX_FLOOR, is_steep
from jaxdecomp._solvers.lanczos import steps_needed

# A start has this much noise, in which a value that has overtaken it will show.
_NOISE = 0.1
# So many values after the last must lie behind it by more than their residuals.
_RIVALS = 3
# A hidden value must have grown by e to about this power before it is ruled out.
_E_FOLDS = 24
# A left vector will do once its residual is this share of its value's distance from the others.
_LEFT_SHARE = 0.1


# The fewest steps between two tests, each of which decomposes the core.
_STRIDE = 4


class _Basis(NamedTuple):
    """A Q = Q core + rest · coupling."""

    rows: Array  # the vectors; unfilled ones are zero
    core: Array
    rest: Array
    coupling: Array


class _State(NamedTuple):
    basis: _Basis
    values: Array
    vectors: Array  # of the core, ranked
    used: Array
    wanted: Array  # the first k of them, made orthonormal at ties
    overlaps: Array  # in a run on Aᴴ: of each right vector with its left one
    width: Array
    excess: Array
    # Common to the batch:
    filled: Array
    steps: Array  # blocks to add before the next test
    total: Array  # blocks so far
    cycle: Array


@dataclasses.dataclass(frozen=True)
class Arnoldi:
    """It restarts from an invariant basis of its core. `keep` and `size` are multiples of `block`.

    A real matrix keeps a real basis. Its last kept row is zero where it would split a pair.
    """

    block: int
    keep: int
    size: int
    max_restarts: int = 2**31 - 1

    def solve(self, problem: General) -> Pairs:
        problem = problem.prepared()
        k, state = problem.k, self._converged(problem)
        rows, small, used, wanted = state.basis.rows, state.vectors, state.used, state.wanted
        core, norm, eps = (
            state.basis.core.astype(small.dtype),
            state.width,
            problem.flat_rounding().eps,
        )
        span = invariant_basis(core, used, problem.order, (state.values, small), k, MAX_FLOOR)
        both = in_parts(partial(from_rows, rows), rows.dtype, jnp.hstack([wanted, span]))
        vectors, basis = jnp.split(both, 2, axis=1)
        values = state.values[:k]
        residuals = column_norms(problem.images((vectors,))[0] - vectors * values)
        allowed = problem.tolerances(values, norm) + MAX_FLOOR * eps * norm
        met = (state.excess <= 1) & jnp.all(residuals <= allowed)

        # Copies that fill the block may have more, which would displace the last value.
        distances = jnp.abs(values[:, None] - state.values[: self.keep])
        copies = distances <= 2 * allowed[:, None]
        is_ahead = problem.priority(values) - problem.priority(values[-1]) > allowed
        met &= (self.block >= k) | ~jnp.any(is_ahead & (jnp.sum(copies, axis=1) >= self.block))

        gaps = jnp.min(jnp.where(copies, norm, distances), axis=1)
        left = self._converged(_adjoint(problem, met, (values, vectors, gaps)))
        inside = column_norms(inverse(inner(span, wanted)).T)
        conditions = jnp.maximum(
            jnp.where(met, 1 / left.overlaps, 1), jnp.nan_to_num(inside, nan=jnp.inf)
        )
        bounds = conditions * (residuals + eps * norm)
        errors, has_digit = value_errors(values, bounds, conditions, norm)
        # A cluster that goes on past the cut has no known extent.
        has_digit &= (conditions < ILL_CONDITIONED) | (
            2 * CROWDED * bounds < jnp.min(distances[:, k:], axis=1)
        )
        # The entries of a graded matrix may fix its small values far better.
        softest = problem.softest_row(met & jnp.any(100 * errors > jnp.abs(values)))
        has_digit &= ~(
            (softest > 0)
            & is_steep(norm, softest)
            & (100 * errors > jnp.maximum(jnp.abs(values), softest))
        )
        return Pairs(
            values,
            (vectors, basis),
            residuals,
            errors,
            next_value=state.values[k],
            width=norm,
            rounding=problem.flat_rounding(norm),
            converged=met & (left.excess <= 1) & jnp.all(has_digit),
            matvecs=(state.total + jnp.where(met, left.total, 0)) * self.block + k,
            restarts=state.cycle,
            conditions=conditions,
        )

    def _converged(self, problem: General) -> _State:
        cycles = jnp.minimum(problem.settings.max_iter, self.max_restarts)

        def unfinished(state: _State) -> Array:
            has_room = (state.filled < self.size) | (state.cycle < cycles)
            return problem.usable & (state.excess > 1) & has_room

        return repeat(unfinished, partial(self._advance, problem), self._first_state(problem))

    def _advance(self, problem: General, state: _State) -> _State:
        # A loop of no or one pass, since a branch would copy the basis.
        full = (state.filled == self.size).astype(jnp.int32)
        basis = loop(full, lambda _, basis: self._restarted(problem, state, basis), state.basis)
        start = jnp.where(full, self.keep, state.filled)
        steps = jnp.minimum(state.steps, (self.size - start) // self.block)

        def step(index: Array, basis: _Basis) -> _Basis:
            seed = fold(problem.settings.seed(5), state.total + index)
            one_pass = partial(reorthogonalize, seed, partial(outside_rows, basis.rows))
            block = until_smooth(one_pass, basis.rest)
            return self._with(
                basis, start + index * self.block, block, problem.operator.matmul(block)
            )

        basis, filled = loop(steps, step, basis), start + steps * self.block
        tested = self._tested(problem, state, basis, filled)
        return tested._replace(
            basis=basis,
            filled=filled,
            steps=steps_needed(state.excess, tested.excess, steps, _STRIDE, self.size),
            total=state.total + steps,
            cycle=state.cycle + full,
        )

    def _first_state(self, problem: General) -> _State:
        (n,), dtype, zero = problem.lengths, problem.dtype, 0 * problem.shift
        block = random_block(problem.settings.seed(4), (n, self.block), dtype)
        wide = jnp.promote_types(dtype, jnp.complex64)
        if problem.start is not None:
            guesses = (
                problem.start
                if dtype.kind == "c"
                else jnp.hstack([problem.start.real, problem.start.imag])
            )
            shares = random_block(
                fold(problem.settings.seed(4), 1), (guesses.shape[1], self.block), dtype
            )
            block = matmul(guesses, shares) + (_NOISE if problem.known is None else 0) * block
        shapes = (self.size, n), (self.size, self.size), (self.block, self.size)
        rows, core, coupling = (jnp.zeros(shape, dtype) for shape in shapes)
        steps = (problem.k + 8) // self.block + (6 if problem.known is None else 2)
        return _State(
            _Basis(rows, core, block, coupling),
            values=jnp.zeros(self.size, wide),
            vectors=jnp.zeros((self.size, self.size), wide),
            used=jnp.zeros(self.size, bool),
            wanted=jnp.zeros((self.size, problem.k), wide),
            overlaps=jnp.zeros(problem.k, zero.dtype),
            width=zero,
            excess=1 / (problem.settings.tol + problem.flat_rounding().eps),
            filled=jnp.int32(0),
            steps=jnp.int32(min(steps, self.size // self.block)),
            total=jnp.int32(0),
            cycle=jnp.int32(1),
        )

    def _restarted(self, problem: General, state: _State, basis: _Basis) -> _Basis:
        pairs, old = (state.values, state.vectors), basis.rows
        turn = invariant_basis(basis.core, state.used, problem.order, pairs, self.keep, 4 * FLOOR)
        rows = old.at[: self.keep].set(from_rows(old, turn).T).at[self.keep :].set(0)
        turn = jnp.pad(turn, ((0, 0), (0, self.size - self.keep)))
        core = inner(turn, matmul(basis.core, turn))
        return _Basis(rows, core, basis.rest, matmul(basis.coupling, turn))

    def _with(self, basis: _Basis, position: Array, block: Array, image: Array) -> _Basis:
        """The new rows of the core come from the old rest."""
        rows = set_rows(basis.rows, position, block.T)
        below, column = matmul(inner(block, basis.rest), basis.coupling), along_rows(rows, image)
        core = lax.dynamic_update_slice_in_dim(
            set_rows(basis.core, position, below), column, position, 1
        )
        coupling = jnp.arange(self.size) == position + jnp.arange(self.block)[:, None]
        return _Basis(rows, core, image - from_rows(rows, column), coupling.astype(core.dtype))

    def _tested(self, problem: General, state: _State, basis: _Basis, filled: Array) -> _State:
        k, index, eps = problem.k, jnp.arange(self.size), problem.flat_rounding().eps
        used = (index < filled) & (
            (index != self.keep - 1) | jnp.any(basis.rows[self.keep - 1] != 0)
        )
        values, small = ranked_eig(basis.core, used, problem.order)
        norm, leading = jnp.maximum(state.width, jnp.max(column_norms(basis.core))), small
        counts = index < jnp.sum(used)
        # As for `eigh`, a shift must not loosen `tol`.
        tolerances = problem.tolerances(
            values, jnp.max(jnp.where(counts, jnp.abs(values - values[0]), 0))
        )
        if problem.known is None:
            widths = tolerances[:k] / 4 + 4 * FLOOR * eps * norm
            leading = leading.at[:, :k].set(untied(basis.core, values[:k], small[:, :k], widths)[0])
        last = matmul(basis.coupling, leading)
        residuals = jnp.sqrt(
            jnp.abs(column_dots(last, matmul(inner(basis.rest, basis.rest), last)))
        )
        allowed = 0.8 * tolerances + eps * norm + jnp.finfo(norm.dtype).tiny
        overlaps = state.overlaps
        if problem.known is None:
            # Each step magnifies a hidden value by about its lead over the bulk's extent. So a
            # rough value close behind the last must be refined, or have been watched for long.
            behind = (problem.priority(values[k - 1]) - problem.priority(values)) * (index >= k)
            watched = (state.total + state.steps).astype(norm.dtype) / _E_FOLDS
            behind *= jnp.where(index < k + _RIVALS, jnp.minimum(watched, 1), watched)
            excess = jnp.max(jnp.where(counts, residuals / jnp.maximum(allowed, behind), 0))
        else:
            wanted, right, gaps = problem.known
            shadows = in_parts(partial(along_rows, basis.rows), basis.core.dtype, right)
            table = jnp.abs(inner(small[:, : self.keep - 1], shadows))
            misfit = (
                jnp.abs(values[: self.keep - 1, None].conj() - wanted)
                + residuals[: self.keep - 1, None]
            )
            # As left vectors, scaled to an overlap of 1, they have these residuals.
            scores = misfit / jnp.maximum(table, eps**2)
            ratios, is_final = (
                jnp.min(scores, axis=0) / (_LEFT_SHARE * gaps),
                jnp.max((residuals / allowed)[: k + _RIVALS]),
            )
            nearest = misfit <= 2 * jnp.min(misfit, axis=0) + allowed[:k]  # several, at a tie
            chosen = jnp.where(ratios <= 1, scores <= _LEFT_SHARE * gaps, nearest)
            overlaps = jnp.minimum(column_norms(jnp.where(chosen, table, 0)), 1)
            excess = jnp.minimum(jnp.max(jnp.where(gaps > 0, ratios, 0)), is_final)
        return state._replace(
            values=values,
            vectors=small,
            used=used,
            wanted=leading[:, :k],
            overlaps=overlaps,
            width=norm,
            excess=excess,
        )


def _adjoint(problem: General, needed: Array, right: tuple[Array, Array, Array]) -> General:
    """The problem of the left vectors, given the values, the right vectors and the gaps."""
    validation = problem.validation._replace(status=jnp.where(needed, problem.validation.status, 1))
    operator = dataclasses.replace(problem.operator, flipped=True)
    return dataclasses.replace(
        problem, operator=operator, validation=validation, start=right[1], known=right
    )
