"""Solves with a problem's deflated, shifted systems.

For the derivative each kept value has its own system. Since that value lies beyond every dropped
one, the system is definite, whatever `which` was. It is singular where a tie straddles the cut, and
then the least-norm solution is returned. A solve that fails, and has no fallback, returns NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import repeat, select, when, xp
from jaxdecomp._jax.double import in_double
from jaxdecomp._linalg.conjugate_residual import conjugate_residual
from jaxdecomp._linalg.orthonormal import Weighted, unweighted
from jaxdecomp._linalg.products import (
    column_any,
    everywhere,
    inner,
    matmul,
    project_out,
    reduce_columns,
)
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Deflated, Pairs
from jaxdecomp._rounding import widths_at_cut


class Search(NamedTuple):
    vectors: Array  # each solution, or if that column is `flat`, the direction that shows it
    solved: Array
    flat: Array  # whether the system turned out not to be definite
    matvecs: Array


def search(system: Deflated, rhs: Array, tol: ArrayLike, max_steps: Array | None = None) -> Search:
    """By the user's preconditioner, if any, and without it for the columns where that stalls."""
    tried = system.preconditioned and system.preconditioned(rhs, tol, 0.0)
    rest = xp.where(tried.solved | tried.flat, 0, rhs) if tried else rhs
    found = conjugate_residual(system.apply, system.damping * rest, tol, 0.0, max_steps)
    vectors = system.damping * xp.where(found.flat, found.residual, found.solution)
    if not tried:
        return Search(vectors, found.solved, found.flat, found.steps * rhs.shape[1])
    vectors = xp.where(tried.flat, tried.residual, xp.where(tried.solved, tried.solution, vectors))
    matvecs = (tried.steps + found.steps) * rhs.shape[1]
    return Search(vectors, found.solved & ~tried.flat, found.flat | tried.flat, matvecs)


def tie_widths(problem: Problem, pairs: Pairs) -> Array:
    widths = widths_at_cut(pairs.values, pairs.errors, pairs.next_value)
    if pairs.dropped is not None:
        return widths
    # An iteration resolves no finer gap, and may not have seen a tie.
    return xp.maximum(widths, problem.tolerances(pairs.values, pairs.width) / 2)


def solve_tolerance(problem: Problem) -> Array:
    """The error gathers along the slowest direction, where a right-hand side has 1/√n of itself."""
    return problem.settings.tol * min(1.0, 16 / problem.lengths[0] ** 0.5)


def solve_deflated(
    may_decompose: bool, problem: Problem, pairs: Pairs, rhs: Array
) -> tuple[Array, Array]:
    """A `DeflatedSolve`, given whether a dense decomposition stands behind it."""
    system, kept = problem.deflated(pairs, pairs.values, slice(None)), pairs.vectors[0]
    widths = system.at(pairs.values - problem.side(pairs.values) * tie_widths(problem, pairs))

    def from_spectrum(values: Array, vectors: Array, widths: Array) -> tuple[Array, Array]:
        gaps, weights = system.at(values[:, None]), inner(vectors, rhs)
        tied = xp.abs(gaps) <= widths
        solution = matmul(vectors, weights * reciprocal(gaps, ~tied))
        return solution, matmul(vectors, xp.where(tied, weights, 0))

    if pairs.dropped is not None:
        return from_spectrum(*pairs.dropped, widths)
    widths = xp.maximum(widths, epsilon(widths.dtype))  # products resolve no finer gap
    # By then, a dense decomposition would have cost about as much.
    max_steps = 200 + len(rhs) if may_decompose else None
    tol, flat = solve_tolerance(problem), widths / problem.squared_lengths(kept)
    solved, known = xp.bool_(False), xp.zeros_like(rhs)
    if system.preconditioned is not None:
        known, _, solved, *_ = system.preconditioned(rhs, tol, flat)
    rest = xp.where(solved, 0, system.damping * rhs)
    found = least_norm(system.apply, rest, flat, tol, max_steps)
    found = xp.where(solved, known, system.damping * found[0]), found[1] / system.damping

    def decomposed() -> tuple[Array, Array]:
        values, vectors = in_double(_spectrum, problem)
        solution, tied_part = from_spectrum(values, vectors, widths)
        # A kept value is tied with itself, but the right-hand side has no part along it.
        ties = (xp.abs(system.at(x[:, None])) <= widths for x in (values, pairs.values))
        every, own = (reduce_columns([x.astype(widths.dtype)])[0] for x in ties)
        return solution, xp.where(every > own, tied_part, 0)

    if may_decompose:
        ran_out = everywhere(xp.isfinite(rhs)) & ~everywhere(xp.isfinite(found[0]))
        with jax.named_scope("fallback"):
            found = when(problem.usable & ran_out, decomposed, found)
    return project_out(kept, found[0], problem.weighted(kept)), project_out(kept, found[1])


def _spectrum(problem: Problem) -> tuple[Array, Array]:
    found = problem.widened().decompose(refined=False)[0]
    return found.values, found.vectors[0]


def least_norm(
    apply: Callable[[Array], Array],
    rhs: Array,
    width: Array,
    tol: Array,
    max_steps: int | None,
    weighted: Weighted = unweighted,
) -> tuple[Array, Array]:
    """The solution and the tied part, from products with M, whose values below `width` are ties.

    One run settles every column that has no tie. For the others it ends at a residual r that is
    near the null part of b, but only to √eps, and two more runs finish: M t = M r is consistent,
    so r − t is the null part in full precision, and b less that part is consistent too.
    """
    State = tuple[Array, Array, Array, Array, Array]

    def run(state: State) -> State:
        stage, target, solution, null_part, tied = state
        found = conjugate_residual(apply, target, tol, width, max_steps, weighted)
        answer = xp.where(found.solved | found.flat, found.solution, xp.nan)
        tied = xp.where(stage == 0, found.flat, tied)
        solution = xp.where((stage == 0) | ((stage == 2) & tied), answer, solution)
        null_part = xp.where(stage == 0, xp.where(tied, found.residual, 0), null_part)
        null_part = xp.where(stage == 1, null_part - answer, null_part)
        assert found.image is not None
        target = xp.where(tied, select(stage == 0, found.image, rhs - null_part), 0)
        return stage + 1, target, solution, null_part, tied

    zero = xp.zeros_like(rhs)
    start = (xp.int32(0), rhs, zero, zero, column_any(rhs != 0))
    return repeat(lambda state: (state[0] < 3) & xp.any(state[-1]), run, start)[2:4]
