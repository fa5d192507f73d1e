"""The linear solves that give the derivative the share of the vectors that were not computed.

Each kept value has its own system, its `Gap`. Since that value lies beyond every dropped one, the
system is definite, whatever `which` was. It is singular where a tie straddles the cut, and then the
least-norm solution is returned. A solve that fails, and has no fallback, returns NaN.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, repeat, when
from jaxdecomp._kernels.conjugate_residual import conjugate_residual
from jaxdecomp._kernels.products import inner, matmul, project_out
from jaxdecomp._kernels.scaling import epsilon, reciprocal
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._rounding import widths_at_cut
from jaxdecomp._solvers.base import Solver


def solve_outside(
    direct: Solver | None, problem: Problem, pairs: Pairs, rhs: Array
) -> tuple[Array, Array]:
    """An `Outside`, given the solver to fall back on."""
    gap, kept = problem.gap(pairs, pairs.values, slice(None)), pairs.vectors[0]
    widths = widths_at_cut(pairs.values, pairs.errors, pairs.following)
    widths = gap.at(pairs.values - problem.side(pairs.values) * widths)
    widths = jnp.maximum(widths, epsilon(widths.dtype))  # a zero matrix has no error to go by

    def from_spectrum(values: Array, vectors: Array) -> tuple[Array, Array]:
        gaps, weights = gap.at(values[:, None]), inner(vectors, rhs)
        tied = jnp.abs(gaps) <= widths
        solution = matmul(vectors, weights * reciprocal(gaps, ~tied).astype(rhs.dtype))
        return solution, matmul(vectors, jnp.where(tied, weights, 0))

    if pairs.dropped is not None:
        return from_spectrum(*pairs.dropped)
    # By then, a full decomposition would have cost about as much.
    max_steps = None if direct is None else 200 + len(rhs)
    # The error gathers along the slowest direction, where rhs has only 1/√n of its norm.
    tol, flat = (
        problem.settings.tol * min(1.0, 16 / len(rhs) ** 0.5),
        widths / problem.stretch(pairs),
    )
    solved, known = jnp.bool_(False), jnp.zeros_like(rhs)
    if gap.guided is not None:
        known, _, solved, *_ = gap.guided(rhs, tol, flat)
    found = _least_norm(gap.apply, jnp.where(solved, 0, gap.damping * rhs), flat, tol, max_steps)
    found = jnp.where(solved, known, gap.damping * found[0]), found[1] / gap.damping

    def decomposed() -> tuple[Array, Array]:
        assert direct is not None
        target = problem.target._replace(k=len(rhs))
        every = direct.solve(dataclasses.replace(problem, target=target, start=None))
        solution, tied_part = from_spectrum(every.values, every.vectors[0])
        # A kept value is tied with itself, but the right-hand side has no part along it.
        cut_is_tied = jnp.sum(jnp.abs(gap.at(every.values[problem.k :, None])) <= widths, 0) > 0
        return solution, jnp.where(cut_is_tied, tied_part, 0)

    if direct is not None:
        ran_out = problem.usable & jnp.any(jnp.isnan(found[0])) & jnp.all(jnp.isfinite(rhs))
        with jax.named_scope("fallback"):
            found = when(ran_out, decomposed, found)
    return project_out(kept, found[0], problem.weighted(kept)), project_out(kept, found[1])


def _least_norm(
    apply: Callable[[Array], Array], rhs: Array, width: Array, tol: Array, max_steps: int | None
) -> tuple[Array, Array]:
    """The solution and the tied part, from products with M, whose values below `width` are ties.

    One run settles every column that has no tie. For the others it ends at a residual r that is
    near the null part of b, but only to √eps, and two more runs finish: M t = M r is consistent,
    so r − t is the null part in full precision, and b less that part is consistent too.
    """
    State = tuple[Array, Array, Array, Array, Array]

    def run(state: State) -> State:
        stage, target, solution, null_part, tied = state
        found = conjugate_residual(apply, target, tol, width, max_steps)
        answer = jnp.where(found.solved | found.flat, found.solution, jnp.nan)
        tied = jnp.where(stage == 0, found.flat, tied)
        solution = jnp.where((stage == 0) | ((stage == 2) & tied), answer, solution)
        null_part = jnp.where(stage == 0, jnp.where(tied, found.residual, 0), null_part)
        null_part = jnp.where(stage == 1, null_part - answer, null_part)
        target = lax.cond(
            (stage == 0) & batch_max(jnp.any(tied)),
            lambda: apply(null_part),
            lambda: jnp.where(tied, rhs - null_part, 0),
        )
        return stage + 1, target, solution, null_part, tied

    zero = jnp.zeros_like(rhs)
    start = (jnp.int32(0), rhs, zero, zero, jnp.any(rhs != 0, axis=0))
    return repeat(lambda state: (state[0] < 3) & jnp.any(state[-1]), run, start)[2:4]
