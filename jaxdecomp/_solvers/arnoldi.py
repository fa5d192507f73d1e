"""Thick-restart Arnoldi, for matrices that are not Hermitian.

A small residual does not make a value accurate. Its condition number does, which takes the left
vector. So a second, shorter run on Aᴴ follows the first.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._kernels.general import invariant_basis, inverse, ranked_eig, untied
from jaxdecomp._kernels.products import (
    along_rows,
    column_dots,
    column_norms,
    from_rows,
    inner,
    matmul,
)
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._operators.views import in_parts
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._problems.general import ILL_CONDITIONED, General, value_errors
from jaxdecomp._rounding import CROWDED, FLOOR, MAX_FLOOR, Sides, is_steep
from jaxdecomp._solvers.lanczos import Lanczos, RowBasis, State

# A start has this much noise, in which a value that has overtaken it will show.
_NOISE = 0.1
# So many values after the last must lie behind it by more than their residuals.
_RIVALS = 3
# A hidden value must have grown by e to about this power before it is ruled out.
_E_FOLDS = 24
# A left vector will do once its residual is this share of its value's distance from the others.
_LEFT_SHARE = 0.1


class _Tested(NamedTuple):
    """What a test leaves in `State.extra`."""

    vectors: Array  # of the core, ranked
    used: Array
    wanted: Array  # the first k of them, made orthonormal at ties
    overlaps: Array  # in a run on Aᴴ: of each right vector with its left one


@dataclasses.dataclass(frozen=True)
class Arnoldi(Lanczos):
    """The restart loop of `Lanczos`, with a full core. It restarts from an invariant basis of that.

    A real matrix keeps a real basis. Its last kept row is zero where it would split a pair.
    """

    def solve(self, problem: Problem) -> Pairs:
        assert isinstance(problem, General)
        problem = dataclasses.replace(problem, operator=problem.operator.prepared())
        k, state = problem.k, self._converged(problem)
        (rows,), (small, used, wanted, _) = state.basis.rows, state.extra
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
        is_ahead = problem.merit(values) - problem.merit(values[-1]) > allowed
        met &= (self.block >= k) | ~jnp.any(is_ahead & (jnp.sum(copies, axis=1) >= self.block))

        gaps = jnp.min(jnp.where(copies, norm, distances), axis=1)
        left = self._converged(_adjoint(problem, met, (values, vectors, gaps)))
        inside = column_norms(inverse(inner(span, wanted)).T)
        conditions = jnp.maximum(
            jnp.where(met, 1 / left.extra.overlaps, 1), jnp.nan_to_num(inside, nan=jnp.inf)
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
            following=state.values[k],
            width=norm,
            rounding=problem.flat_rounding()._replace(level=norm, norm=norm),
            converged=met & (left.excess <= 1) & jnp.all(has_digit),
            leading=jnp.zeros(k, bool),
            matvecs=(state.total + jnp.where(met, left.total, 0)) * self.block + k,
            cycles=state.cycle,
            conditions=conditions,
        )

    def _first_state(self, problem: Problem) -> State:
        assert isinstance(problem, General)
        state, dtype = super()._first_state(problem), problem.operator.dtype
        block, wide = state.basis.rest, jnp.promote_types(dtype, jnp.complex64)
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
        coupling = jnp.zeros((self.block, self.size), dtype)
        tested = _Tested(
            jnp.zeros((self.size, self.size), wide),
            jnp.zeros(self.size, bool),
            jnp.zeros((self.size, problem.k), wide),
            state.residuals[: problem.k],
        )
        return state._replace(
            basis=state.basis._replace(rest=block, coupling=coupling),
            values=jnp.zeros(self.size, wide),
            residuals=jnp.zeros(self.size, state.width.dtype),
            steps=jnp.int32(
                min(
                    (problem.k + 8) // self.block + (6 if problem.known is None else 2),
                    self.size // self.block,
                )
            ),
            extra=tested,
        )

    def _is_local(self, problem: Problem) -> bool:
        return False

    def _restarted(self, problem: Problem, state: State, basis: RowBasis) -> RowBasis:
        assert isinstance(problem, General) and basis.coupling is not None
        pairs, (old,) = (state.values, state.extra.vectors), basis.rows
        turn = invariant_basis(
            basis.core, state.extra.used, problem.order, pairs, self.keep, 4 * FLOOR
        )
        rows = old.at[: self.keep].set(from_rows(old, turn).T).at[self.keep :].set(0)
        turn = jnp.pad(turn, ((0, 0), (0, self.size - self.keep)))
        return basis._replace(
            rows=(rows,),
            core=inner(turn, matmul(basis.core, turn)),
            coupling=matmul(basis.coupling, turn),
        )

    def _with(self, basis: RowBasis, position: Array, vectors: Sides, images: Sides) -> RowBasis:
        """A Q = Q H + rest · coupling, so the new rows of H come from the old rest."""
        assert basis.coupling is not None
        rows = lax.dynamic_update_slice_in_dim(basis.rows[0], vectors[0].T, position, 0)
        below, column = (
            matmul(inner(vectors[0], basis.rest), basis.coupling),
            along_rows(rows, images[0]),
        )
        core = lax.dynamic_update_slice_in_dim(basis.core, below, position, 0)
        core = lax.dynamic_update_slice_in_dim(core, column, position, 1)
        coupling = jnp.arange(self.size) == position + jnp.arange(self.block)[:, None]
        return RowBasis(
            (rows,), core, images[0] - from_rows(rows, column), None, coupling.astype(core.dtype)
        )

    def _tested(self, problem: Problem, state: State, basis: RowBasis, filled: Array) -> State:
        assert isinstance(problem, General) and basis.coupling is not None
        k, index, eps = problem.k, jnp.arange(self.size), problem.flat_rounding().eps
        used = (index < filled) & (
            (index != self.keep - 1) | jnp.any(basis.rows[0][self.keep - 1] != 0)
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
        overlaps = state.extra.overlaps
        if problem.known is None:
            # Each step magnifies a hidden value by about its lead over the bulk's extent. So a
            # rough value close behind the last must be refined, or have been watched for long.
            behind = (problem.merit(values[k - 1]) - problem.merit(values)) * (index >= k)
            watched = (state.total + state.steps).astype(norm.dtype) / _E_FOLDS
            behind *= jnp.where(index < k + _RIVALS, jnp.minimum(watched, 1), watched)
            excess = jnp.max(jnp.where(counts, residuals / jnp.maximum(allowed, behind), 0))
        else:
            wanted, right, gaps = problem.known
            shadows = in_parts(partial(along_rows, basis.rows[0]), basis.core.dtype, right)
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
        extra = _Tested(small, used, leading[:, :k], overlaps)
        return state._replace(
            values=values, residuals=residuals, width=norm, excess=excess, extra=extra
        )


def _adjoint(problem: General, needed: Array, right: tuple[Array, Array, Array]) -> General:
    """The problem of the left vectors, given the values, the right vectors and the gaps."""
    survey = problem.survey._replace(status=jnp.where(needed, problem.survey.status, 1))
    operator = dataclasses.replace(problem.operator, flipped=True)
    return dataclasses.replace(
        problem, operator=operator, survey=survey, start=right[1], known=right
    )
