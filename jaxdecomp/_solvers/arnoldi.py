"""Thick-restart block Arnoldi (Stewart's Krylov–Schur method, 2001), for any square matrix.

    A Q = Q H + R C

A restart keeps an invariant subspace of H. It goes on until the wanted residuals are small, and
`exclusion.py` leaves little chance of a better value. A real matrix keeps a real basis, whose last
kept row is zero where it would split a conjugate pair.
"""

from functools import partial
from typing import NamedTuple

import jax
from jax import Array

from jaxdecomp._backend import in_use, loop, repeat, set_rows, when, xp
from jaxdecomp._linalg.general import invariant_basis, ranked_eig, untied
from jaxdecomp._linalg.orthonormal import (
    Attempt,
    Columns,
    reorthogonalize,
    until_smooth,
    unweighted,
)
from jaxdecomp._linalg.products import (
    along_rows,
    column_squares,
    everywhere,
    from_rows,
    inner,
    largest,
    matmul,
    totals,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._operators.views import in_parts
from jaxdecomp._problems.general import Found, General
from jaxdecomp._rounding import FLOOR, MAX_FLOOR
from jaxdecomp._solvers.exclusion import Cycle, doubt, edge
from jaxdecomp._solvers.lanczos import residual_norms, steps_needed
from jaxdecomp._solvers.plan import Sizes

# A start has this much noise, in which a value that has overtaken it will show.
_NOISE = 0.1
# The fewest steps between two tests, each of which decomposes H.
_STRIDE = 4
# Each restart leaves a record of block × size numbers, and there is room for this many.
_MAX_RECORDED = 2**21


class _Krylov(NamedTuple):
    basis: Array  # the vectors, as rows; those not in use are zero
    projected: Array  # H
    remainder: Array  # R
    coupling: Array  # C
    filled: Array  # common to the batch
    start: Array  # X: the block that this cycle started from, in the basis
    is_fresh: Array  # whether that is still R
    past: Cycle  # with a row for each restart


class _Ritz(NamedTuple):
    """The pairs of H, the most wanted first. Those of the rows that are not `used` come last."""

    cycle: Cycle
    vectors: Array
    used: Array
    wanted: Array  # the first k vectors, made orthonormal at ties
    norm: Array  # of A, as far as it has been seen
    weakest: Array  # once they have converged, where a better value could most easily hide


class _State(NamedTuple):
    krylov: _Krylov
    ritz: _Ritz
    ratio: Array  # of the worst residual, or of the chance of a miss, to what it may be
    # Common to the batch:
    steps: Array  # blocks to add before the next test
    total_steps: Array
    restarts: Array


def _expanded(problem: General, seed: Array, krylov: _Krylov) -> _Krylov:
    basis, projected, remainder, coupling, filled, start, is_fresh, past = krylov
    one_pass = partial(reorthogonalize, seed, in_use(basis, filled), unweighted)
    block, width = (
        until_smooth(one_pass, Attempt.of(Columns(remainder, None))).block,
        remainder.shape[1],
    )
    basis, beta = set_rows(basis, filled, block.T), inner(block, remainder)
    image, grown = problem.operator.matmul(block), in_use(basis, filled + width)
    column = along_rows(grown, image)
    projected = set_rows(set_rows(projected, filled, matmul(beta, coupling)), filled, column, 1)
    last = (xp.arange(len(basis)) == filled + xp.arange(width)[:, None]).astype(block.dtype)
    start = xp.where(is_fresh, inner(last, beta), start)
    remainder = image - from_rows(grown, column)
    return _Krylov(basis, projected, remainder, last, filled + width, start, xp.bool_(False), past)


def _restarted(problem: General, keep: int, state: _State, krylov: _Krylov) -> _Krylov:
    (cycle, vectors, used, _, _, weakest), size = state.ritz, len(krylov.basis)
    values, index = cycle.values, xp.arange(size)
    # A restart damps the start near each value that it drops. So it keeps those near a doubt.
    merits = problem.priority(values)
    distances = xp.minimum(xp.abs(values - weakest), xp.abs(values.conj() - weakest))
    ranks = xp.where((merits >= merits[problem.k]) | xp.isnan(weakest), -1, distances)
    order = xp.argsort(xp.where(index < totals(used)[0], ranks, xp.inf), stable=True)
    values, vectors = values[order], vectors[:, order]
    turn = invariant_basis(
        krylov.projected, used, problem.order, (values, vectors), keep, 4 * FLOOR
    )
    kept = from_rows(krylov.basis, turn).T
    turn = xp.pad(turn, ((0, 0), (0, size - keep)))
    return krylov._replace(
        basis=xp.concatenate([kept, xp.zeros((size - keep, kept.shape[1]), kept.dtype)]),
        projected=inner(turn, matmul(krylov.projected, turn)),
        coupling=matmul(krylov.coupling, turn),
        filled=xp.int32(keep),
        is_fresh=xp.bool_(True),
        past=jax.tree.map(lambda x, y: set_rows(x, state.restarts, y[None]), krylov.past, cycle),
    )


def _tested(
    problem: General, keep: int, krylov: _Krylov, norm: Array, restarts: Array
) -> tuple[_Ritz, Array]:
    """The Ritz pairs, and the state's `ratio`."""
    k, eps, index = problem.k, problem.working_eps, xp.arange(len(krylov.basis))
    is_skipped = (index == keep - 1) & everywhere(krylov.basis[keep - 1] == 0)
    used = (index < krylov.filled) & ~is_skipped
    values, vectors = ranked_eig(krylov.projected, used, problem.order)
    norm = xp.maximum(norm, xp.sqrt(largest(column_squares(krylov.projected))))
    is_value = index < totals(used)[0]
    # As for `eigh`, a shift must not loosen `tol`.
    width = largest(xp.where(is_value, xp.abs(values - values[0]), 0))
    tolerances = problem.tolerances(values, width)
    widths = tolerances[:k] / 4 + 4 * FLOOR * eps * norm
    wanted = untied(krylov.projected, values[:k], vectors[:, :k], widths)[0]
    last = matmul(krylov.coupling, xp.hstack([wanted, vectors[:, k:]]))
    allowed = 0.8 * tolerances + eps * norm + xp.finfo(eps.dtype).tiny
    ratios = residual_norms(Columns(krylov.remainder, None), last) / allowed
    cycle = Cycle.of(values, vectors, krylov.start, krylov.coupling, krylov.remainder)

    def exclusion() -> tuple[Array, Array]:
        margins = tolerances + MAX_FLOOR * eps * norm + xp.finfo(eps.dtype).tiny ** 0.25
        points = edge(problem, values, margins, is_value & (ratios <= 1))
        spread = (1 if problem.start is None else _NOISE) / len(krylov.remainder) ** 0.5
        return doubt(points, krylov.past, restarts, cycle, spread)

    ratio = largest(ratios[:k])
    ratio, weakest = when(ratio <= 1, exclusion, (ratio, xp.full_like(values[0], xp.nan)))
    return _Ritz(cycle, vectors, used, wanted, norm, weakest), ratio


def _first_state(problem: General, sizes: Sizes, max_restarts: int) -> _State:
    (block, _, size), k, (n,), dtype = sizes, problem.k, problem.lengths, problem.dtype
    seed, zero = problem.settings.seed(4), xp.zeros_like(problem.shift)
    start = random_block(seed, (n, block), dtype)
    if (guesses := problem.start) is not None:
        guesses = guesses if dtype.kind == "c" else xp.hstack([guesses.real, guesses.imag])
        shares = random_block(fold(seed, 1), (guesses.shape[1], block), dtype)
        start = matmul(guesses, shares) + _NOISE * start
    wide = xp.promote_types(dtype, xp.complex64)
    basis, projected, coupling = (
        xp.zeros(x, dtype) for x in ((size, n), (size, size), (block, size))
    )
    cycle = Cycle(
        *(xp.zeros(x, wide) for x in (size, (size, block), (block, size), (block, block)))
    )
    past, none = Cycle(*(xp.zeros((max_restarts, *x.shape), wide) for x in cycle)), xp.int32(0)
    vectors, wanted = (xp.zeros((size, count), wide) for count in (size, k))
    return _State(
        _Krylov(basis, projected, start, coupling, none, coupling.T, xp.bool_(True), past),
        _Ritz(cycle, vectors, xp.zeros(size, bool), wanted, zero, cycle.values[0]),
        ratio=1 / (problem.settings.tol + problem.working_eps),
        steps=xp.int32((k + 8) // block + 6),
        total_steps=none,
        restarts=none,
    )


def arnoldi(problem: General, sizes: Sizes, max_restarts: int) -> Found:
    max_restarts = min(max_restarts, max(_MAX_RECORDED // (sizes.block * sizes.size), 100))
    (block, keep, size), k = sizes, problem.k
    limit, seed = xp.minimum(problem.settings.max_iter - 1, max_restarts), problem.settings.seed(5)

    def cycle(state: _State) -> _State:
        is_full = (state.krylov.filled == size).astype(xp.int32)
        # A loop of no or one pass, since a branch would copy the basis.
        krylov = loop(is_full, lambda _, x: _restarted(problem, keep, state, x), state.krylov)
        steps, total = xp.minimum(state.steps, (size - krylov.filled) // block), state.total_steps
        krylov = loop(steps, lambda i, x: _expanded(problem, fold(seed, total + i), x), krylov)
        restarts = state.restarts + is_full
        ritz, ratio = _tested(problem, keep, krylov, state.ritz.norm, restarts)
        following = steps_needed(state.ratio, ratio, steps, _STRIDE, size)
        return _State(krylov, ritz, ratio, following, total + steps, restarts)

    def unfinished(state: _State) -> Array:
        may_go_on = (state.krylov.filled < size) | (state.restarts < limit)
        return problem.usable & (state.ratio > 1) & may_go_on

    end = repeat(unfinished, cycle, _first_state(problem, sizes, max_restarts))
    ((values, *_), vectors, used, wanted, norm, _), rows = end.ritz, end.krylov.basis
    projected = end.krylov.projected.astype(vectors.dtype)
    span = invariant_basis(projected, used, problem.order, (values, vectors), k, MAX_FLOOR)
    both = in_parts(partial(from_rows, rows), rows.dtype, xp.hstack([wanted, span]))

    # Copies that fill the block may have more, which would displace the last value.
    allowed = problem.allowed(values[:k], norm)
    is_copy = xp.abs(values[:keep, None] - values[:k]) <= 2 * allowed
    is_whole = (block >= k) | everywhere(is_copy[k - 1] | (xp.sum(is_copy, axis=0) < block))
    converged, matvecs = (end.ratio <= 1) & is_whole, end.total_steps * block
    return Found(
        values[:keep], both[:, :k], both[:, k:], norm, converged, matvecs, end.restarts + 1
    )
