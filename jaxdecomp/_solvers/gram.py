"""Singular triplets of a tall array from the eigenpairs of Aᴴ A.

Forming Aᴴ A is the fastest way to read a tall matrix, but it squares the condition number. So
the answer is checked on A itself, and refined there if it falls short.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.full import full_svd
from jaxdecomp._numerics.orthonormal import orthonormalize
from jaxdecomp._numerics.pairs import Pairs
from jaxdecomp._numerics.products import column_norms, inner, matmul
from jaxdecomp._numerics.scaling import epsilon, reciprocal, root
from jaxdecomp._operators.base import Scaled
from jaxdecomp._operators.dense import Dense, gram_matrix
from jaxdecomp._solvers.dense import finish_direct
from jaxdecomp._solvers.krylov import Plan, solve_krylov
from jaxdecomp._solvers.problem import Problem


def solve_gram(
    problem: Problem,
    solve_square: Callable[[Problem], Pairs],
    refinement: Plan | None,
    in_slabs: bool,
    left_wanted: bool,
) -> Pairs:
    """Without `left_wanted`, A is not read again where a rounding bound settles the check."""
    operator, k = problem.operator, problem.k
    gram = gram_matrix(operator, in_slabs)
    square = Scaled(Dense(gram), jnp.ones_like(problem.tol))
    squared = solve_square(
        dataclasses.replace(problem, operator=square, tol=problem.tol / 2, hermitian=True)
    )
    values, right, norm = root(squared.values), squared.right, root(squared.norm)
    inverse = reciprocal(values)
    rounding = epsilon(norm.dtype) * squared.norm
    # Values near the rounding error of Aᴴ A may be out of order, whatever their residuals.
    resolved = squared.converged & (squared.values[-1] > 1000 * rounding)
    allowance = problem.allowance(values, norm)
    left = operator.matmul(right) * inverse.astype(right.dtype)

    def true_residuals(left: Array) -> Array:
        return column_norms(operator.rmatmul(left) - right * values.astype(right.dtype))

    if left_wanted:
        residuals = true_residuals(left)
    else:
        bound = (squared.residuals + 2 * rounding) * inverse
        residuals = when(
            resolved & jnp.any(bound > allowance),
            lambda: true_residuals(operator.matmul(right) * inverse.astype(right.dtype)),
            bound,
        )
    trusted = resolved & jnp.all(residuals <= allowance)
    matvecs = jnp.int32(operator.shape[1] + 2 * k)

    def refine() -> Pairs:
        if refinement is None:
            better = _solve_by_range(problem)
        else:
            better = solve_krylov(dataclasses.replace(problem, start=right), refinement)
        return better._replace(matvecs=better.matvecs + matvecs, dropped=None)

    # `left` stays out of the branch, so that it is never computed unless it is used.
    quick = Pairs(values, right, jnp.zeros_like(left), residuals, trusted, norm, matvecs)
    pairs = when(problem.usable & ~trusted, refine, quick)
    assert pairs.left is not None
    return pairs._replace(left=jnp.where(trusted, left, pairs.left), gram=(gram, trusted))


def _solve_by_range(problem: Problem) -> Pairs:
    """A full SVD through a basis of the range, which a sharded matrix allows."""
    matrix = problem.operator.entries()
    basis = orthonormalize(matrix, problem.seed)
    left, values, right = full_svd(inner(basis, matrix))
    return finish_direct(problem, matrix, matmul(basis, left[:, : problem.k]), values, right)
