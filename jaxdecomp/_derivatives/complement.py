"""The linear solves that give the share of the vectors that were not computed.

Each kept value λ has its own system, λ − A outside the kept vectors. Since λ lies beyond every
dropped value, that is definite, whatever `which` was. It is singular where a tie straddles the
cut, and then the least-norm solution is returned. A solve that fails returns NaN.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.conjugate_residual import conjugate_residual
from jaxdecomp._numerics.control import batch_max
from jaxdecomp._numerics.pairs import Pairs
from jaxdecomp._numerics.products import inner, matmul, project_out
from jaxdecomp._numerics.scaling import default_tol, reciprocal
from jaxdecomp._operators.base import Operator, deflated_normal


def tie_width(values: Array, floor: Array) -> Array:
    """How close to each value another must be to count as tied with it."""
    return 2 * default_tol(values.dtype) * jnp.abs(values) + floor


class Solved(NamedTuple):
    """A solved problem, all of it constant under differentiation."""

    operator: Operator
    pairs: Pairs
    side: Array  # +1 for each value above the dropped ones, −1 for each below
    floor: Array  # values below this are rounding error
    tol: Array

    @property
    def tie_width(self) -> Array:
        return tie_width(self.pairs.values, self.floor)


def solve_eigen(solved: Solved, rhs: Array) -> Array:
    """x with λ x − A x = rhs, column by column, outside the kept vectors."""
    pairs, dtype = solved.pairs, rhs.dtype
    if pairs.dropped is not None:
        values, vectors = pairs.dropped
        gaps = pairs.values - values[:, None]
        return _spectral(vectors, gaps, jnp.abs(gaps) <= solved.tie_width, rhs)[0]

    operator, unit = solved.operator.prepared(), reciprocal(pairs.norm)
    weight = (solved.side * unit).astype(dtype)

    def shifted(block: Array) -> Array:
        outside = project_out(pairs.right, block)
        image = outside * pairs.values.astype(dtype) - operator.matmul(outside)
        return project_out(pairs.right, image) * weight + (block - outside)

    return _least_norm(shifted, rhs * weight, solved.tie_width * unit, solved.tol)[0]


def solve_singular(solved: Solved, rhs_left: Array, rhs_right: Array) -> tuple[Array, Array]:
    """x, y with σ x − A y = b and σ y − Aᴴ x = c, outside the kept vectors.

    Eliminating x leaves (σ² − Aᴴ A) y = σ c + Aᴴ b, on the short side and in half the steps.
    """
    pairs, dtype = solved.pairs, rhs_left.dtype
    left, right = pairs.left, pairs.right
    assert left is not None
    inverse = reciprocal(pairs.values, pairs.values > solved.floor)
    b, c = rhs_left * inverse.astype(dtype), rhs_right * inverse.astype(dtype)
    if right.shape[0] == right.shape[1]:
        return b, jnp.zeros_like(c)

    operator = solved.operator.prepared()
    returned = project_out(right, operator.rmatmul(b)) * inverse.astype(dtype)
    solve = _normal_solver(solved._replace(operator=operator), inverse)

    # At a tie with a dropped triplet (u, v), only the direction (u, v) is singular. The least-norm
    # answer keeps the part along (u, −v), which takes the tied part of a second right-hand side.
    def one_side(wanted: Array, rhs: Array) -> tuple[Array, tuple[Array, Array]]:
        solution, tied_part = solve(jnp.where(wanted, rhs, 0))
        return jnp.any(tied_part != 0, axis=0), (solution, tied_part)

    sides = jnp.stack([c + returned, c - returned])
    found: Any = lax.scan(one_side, jnp.ones(len(inverse), bool), sides)
    _, (solutions, tied_parts) = found
    y = solutions[0] + tied_parts[1] / 4
    image = project_out(left, operator.matmul(y - tied_parts[0] / 2))
    return b + image * inverse.astype(dtype), y


def _normal_solver(solved: Solved, inverse: Array) -> Callable[[Array], tuple[Array, Array]]:
    """A least-norm solver for 1 − Aᴴ A / σ², given 1 / σ."""
    pairs = solved.pairs
    left, right = pairs.left, pairs.right
    assert left is not None
    width = 2 * solved.tie_width * inverse
    if pairs.dropped is not None:
        values, vectors = pairs.dropped
        gaps = (pairs.values - values[:, None]) * (pairs.values + values[:, None]) * inverse**2
        return lambda rhs: _spectral(vectors, gaps, jnp.abs(gaps) <= width, rhs)

    def normal(block: Array) -> Array:
        def by_products() -> Array:
            return deflated_normal(solved.operator, left, right, block)

        if pairs.gram is None:
            return by_products()
        gram, resolves = pairs.gram
        return lax.cond(
            batch_max(~resolves),
            by_products,
            lambda: project_out(right, matmul(gram, project_out(right, block))),
        )

    def shifted(block: Array) -> Array:
        return block - normal(block) * (inverse**2).astype(block.dtype)

    return lambda rhs: _least_norm(shifted, rhs, width, solved.tol)


def _spectral(vectors: Array, gaps: Array, tied: Array, rhs: Array) -> tuple[Array, Array]:
    """The least-norm solution, and the part of `rhs` left unsolved, from a known spectrum."""
    weights = inner(vectors, rhs)
    solution = matmul(vectors, weights * reciprocal(gaps, ~tied).astype(rhs.dtype))
    return solution, matmul(vectors, jnp.where(tied, weights, 0))


def _least_norm(
    apply: Callable[[Array], Array], rhs: Array, width: Array, tol: Array
) -> tuple[Array, Array]:
    """The same, from products with M, whose values below `width` count as zero.

    One run settles every column that has no tie. For the others it ends at a residual r that is
    near the null part of b, but only to √eps, and two more runs finish: M t = M r is consistent,
    so r − t is the null part in full precision, and b less that part is consistent too.
    """
    # The error gathers along the slowest direction, where rhs has only 1/√n of its norm.
    tol = tol * min(1.0, 16 / len(rhs) ** 0.5)
    State = tuple[Array, Array, Array, Array, Array]

    def run(state: State) -> State:
        stage, target, solution, null_part, tied = state
        found = conjugate_residual(apply, target, tol, width)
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

    def unfinished(state: State) -> Array:
        return (state[0] < 3) & batch_max(jnp.any(state[-1]))

    zero = jnp.zeros_like(rhs)
    start = (jnp.int32(0), rhs, zero, zero, jnp.any(rhs != 0, axis=0))
    return lax.while_loop(unfinished, run, start)[2:4]
