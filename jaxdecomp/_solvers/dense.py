"""The direct route: decompose the whole matrix and keep k pairs."""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.full import full_eigh, full_svd
from jaxdecomp._numerics.orthonormal import orthonormalize
from jaxdecomp._numerics.pairs import Pairs
from jaxdecomp._numerics.products import column_maxima, column_norms, inner, matmul
from jaxdecomp._solvers.problem import FLOOR, Problem

# LAPACK's sums down a column longer than this can lose a hundred eps on repeated values.
_LONG = 10_000


def solve_dense(problem: Problem) -> Pairs:
    rows, columns = problem.operator.shape
    if rows > max(_LONG, 8 * columns):
        return solve_by_range(problem)
    matrix, k = problem.operator.entries(), problem.k
    if not problem.hermitian:
        left, values, right = full_svd(matrix)
        return _finish(problem, matrix, left[:, :k], values, right)
    values, vectors = full_eigh(matrix)
    if problem.which == "largest":
        values, vectors = values[::-1], vectors[:, ::-1]
    elif problem.which == "magnitude":
        order = jnp.argsort(jnp.abs(values))[::-1]
        values, vectors = values[order], vectors[:, order]
    return _finish(problem, matrix, None, values, vectors)


def solve_by_range(problem: Problem) -> Pairs:
    """A full SVD through a basis of the range, by products alone, which a sharded matrix allows."""
    matrix = problem.operator.entries()
    basis = orthonormalize(matrix, problem.seed)
    left, values, right = full_svd(inner(basis, matrix))
    return _finish(problem, matrix, matmul(basis, left[:, : problem.k]), values, right)


def _finish(
    problem: Problem, matrix: Array, left: Array | None, values: Array, right: Array
) -> Pairs:
    """The first k of a full, ordered set of pairs, checked against `matrix`."""
    k, norm = problem.k, column_maxima(jnp.abs(values))
    kept, vectors = values[:k].astype(matrix.dtype), right[:, :k]
    residuals = column_norms(matmul(matrix, vectors) - (vectors if left is None else left) * kept)
    if left is not None:
        residuals = jnp.maximum(residuals, column_norms(inner(matrix, left) - vectors * kept))
    # A direct method cannot iterate further, and its backward error grows with the size.
    floor = FLOOR * (8 + len(matrix) ** 0.5)
    converged = jnp.all(residuals <= problem.allowance(values[:k], norm, floor))
    matvecs = jnp.int32(len(values))
    return Pairs(
        values[:k], vectors, left, residuals, converged, norm, matvecs, (values[k:], right[:, k:])
    )
