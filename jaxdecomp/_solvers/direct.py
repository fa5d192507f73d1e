"""The direct solver: decompose the whole matrix, and keep k pairs."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.control import repeat, select, when
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.orthonormal import orthonormalize
from jaxdecomp._kernels.products import (
    adjoint,
    column_dots,
    column_maxima,
    inner,
    is_orthonormal,
    matmul,
)
from jaxdecomp._problems.base import Pairs, Problem, Ritz
from jaxdecomp._rounding import CROWDED, Rounding, Sides, direct_floor
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.polish import polish


@dataclasses.dataclass(frozen=True)
class Direct(Solver):
    """One library call, checked against the matrix, and polished where it falls short."""

    # For a tall matrix, go through a basis of its range. That takes products alone, so it keeps a
    # sharded matrix in place, and it is more accurate than LAPACK's sums down very long columns.
    by_range: bool = False
    max_polishes: int = 8

    def solve(self, problem: Problem) -> Pairs:
        matrix, k = problem.operator.entries(), problem.k
        # The matrix whose rows belong to each side.
        facing = (adjoint(matrix), matrix)[-len(problem.lengths) :]

        def with_images(values: Array | None, vectors: Sides) -> Ritz:
            images: Sides = (matmul(matrix, vectors[0]),)
            images = (inner(matrix, vectors[1]), *images) if len(vectors) > 1 else images
            values = column_dots(vectors[0], images[0]) if values is None else values
            return Ritz(values, vectors, images, problem.duals(vectors)).sharpened()

        def row_sizes(factors: Sides) -> Sides:
            rows = zip(facing, factors[::-1], strict=True)
            return tuple(column_maxima(jnp.abs(a.T) * factor)[:, None] for a, factor in rows)

        ritz = with_images(*self._decompose(problem, matrix))
        rounding = problem.refined(
            problem.flat_rounding(), ritz.values, ritz.vectors, ritz.values[:k], row_sizes
        )
        State = tuple[Ritz, Rounding, Array, Array]

        def polished(state: State) -> State:
            old, rounding, converged, passes = state
            new = with_images(None, self._polished(problem, matrix, old.vectors))
            rounding = rounding.measure(row_sizes, ~rounding.measured & ~converged)
            rounding = problem.seeing(rounding, new.values, new.vectors)
            judged = _judged(problem, new, rounding, settle=passes >= self.max_polishes // 2)
            return *select(converged, state[:3], judged), passes + 1

        state = (*_judged(problem, ritz, rounding), jnp.int32(0))
        if self.max_polishes:
            state = repeat(
                lambda s: problem.usable & ~s[2] & (s[3] < self.max_polishes), polished, state
            )
        ritz, rounding, converged, _ = state
        kept = ritz.take(slice(k))
        return Pairs(
            kept.values,
            kept.vectors,
            kept.residual_norms,
            problem.errors(rounding, kept.values, kept.vectors),
            following=jnp.append(ritz.values, jnp.nan)[k],
            width=column_maxima(ritz.values) + column_maxima(-ritz.values),
            rounding=rounding,
            converged=converged,
            leading=jnp.full(k, converged),
            matvecs=jnp.int32(len(ritz.values)),
            cycles=jnp.int32(0),
            dropped=(ritz.values[k:], ritz.vectors[0][:, k:]),
        )

    def _decompose(self, problem: Problem, matrix: Array) -> tuple[Array, Sides]:
        if self.by_range:
            basis = orthonormalize(matrix, problem.settings.seed(1))
            values, (right, left) = problem.decompose(inner(basis, matrix))
            vectors: Sides = right, matmul(basis, left)
        else:
            values, vectors = problem.decompose(matrix)
        if problem.target.which == "largest":
            return values, vectors
        smallest = problem.target.which == "smallest"
        order = slice(None, None, -1) if smallest else jnp.argsort(-problem.merit(values))
        return values[order], tuple(x[:, order] for x in vectors)

    def _polished(self, problem: Problem, matrix: Array, vectors: Sides) -> Sides:
        return polish(problem, matrix, vectors)

    @property
    def factors(self) -> bool:
        return True

    def without_fallbacks(self) -> Solver:
        return dataclasses.replace(self, max_polishes=0)

    @property
    def direct(self) -> Solver:
        return self


def _judged(
    problem: Problem, ritz: Ritz, rounding: Rounding, settle: Array | None = None
) -> tuple[Ritz, Rounding, Array]:
    """All pairs in order, and whether they are accurate enough.

    A value that is rounding error could lie anywhere among finer ones near zero, so the entries fix
    neither their order nor their vectors. To `settle` is to accept those at its accuracy.
    """
    merit = problem.merit(ritz.values, problem.errors(rounding, ritz.values, ritz.vectors))
    ritz = when(jnp.any(merit[1:] > merit[:-1]), lambda: ritz.take(jnp.argsort(-merit)), ritz)
    values, k = ritz.values, problem.k
    tolerances = problem.tolerances(values, column_maxima(values) + column_maxima(-values))
    # A dropped pair matters through its distance from the kept ones.
    distance = jnp.where(jnp.arange(len(values)) < k, 0, jnp.abs(values - values[k - 1]))
    tolerances = jnp.maximum(tolerances, problem.settings.tol * distance)
    if settle is not None:
        sizes, errors = jnp.abs(values + problem.shift), problem.errors(rounding, *ritz[:2])
        blur = CROWDED * column_maxima(jnp.where(sizes <= CROWDED * errors, errors, 0))
        tolerances = jnp.where(settle & (sizes <= blur), jnp.maximum(tolerances, blur), tolerances)
    floor = direct_floor(problem.operator.shape[0])
    excess = problem.excess(rounding, ritz, tolerances, floor)
    converged = column_maxima(excess) <= 1
    if not on_cpu() and not problem.has_mass:  # at a tie, residuals would not show it
        converged &= is_orthonormal(ritz.vectors[0], floor)
    return ritz, rounding, converged
