"""Singular triplets of a tall operator from the eigenpairs of Aᴴ A.

That needs no basis on the long side, and forming Aᴴ A is the fastest way to read a very tall
array. But it squares the condition number, so the answer is checked on A itself, and refined
there if it falls short.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.pairs import Pairs
from jaxdecomp._numerics.products import column_norms
from jaxdecomp._numerics.scaling import epsilon, reciprocal, root
from jaxdecomp._operators.base import Normal, Scaled
from jaxdecomp._operators.dense import Dense, gram_matrix
from jaxdecomp._solvers.dense import solve_by_range
from jaxdecomp._solvers.krylov import Plan, solve_krylov
from jaxdecomp._solvers.problem import Problem


class GramPlan(NamedTuple):
    formed: bool  # solve with Aᴴ A as an array, instead of with two products per step
    stored: bool  # hand that array to the derivative
    in_slabs: bool
    recheck: bool  # read A for the check even where a bound on the rounding would settle it
    refinement: Plan | None  # None decomposes A in full


def solve_gram(problem: Problem, plan: GramPlan, solve_square: Callable[[Problem], Pairs]) -> Pairs:
    operator, k = problem.operator, problem.k
    gram = gram_matrix(operator, plan.in_slabs) if plan.formed or plan.stored else None
    square = Dense(gram) if plan.formed and gram is not None else Normal(operator.prepared())
    squared = solve_square(
        dataclasses.replace(
            problem,
            operator=Scaled(square, jnp.ones_like(problem.tol)),
            tol=0.8 * problem.tol,
            hermitian=True,
            first_floor=0.5,  # on A, this floor is magnified by σ₁ / σ
        )
    )
    values, right, norm = root(squared.values), squared.right, root(squared.norm)
    inverse = reciprocal(values)
    rounding = jnp.maximum(epsilon(norm.dtype), problem.noise) * squared.norm
    # Values near the rounding error of Aᴴ A may be out of order, whatever their residuals.
    resolved = squared.values > 1000 * rounding
    allowance = problem.allowance(values, norm)

    def left_vectors() -> Array:
        return operator.matmul(right) * inverse.astype(right.dtype)

    def true_residuals(left: Array) -> Array:
        return column_norms(operator.rmatmul(left) - right * values.astype(right.dtype))

    left = left_vectors()
    if plan.recheck:
        residuals = true_residuals(left)
    else:
        bound = (squared.residuals + 2 * rounding) * inverse
        unsettled = resolved[-1] & jnp.any(bound > allowance)
        residuals = when(unsettled, lambda: true_residuals(left_vectors()), bound)
    trusted = squared.converged & resolved[-1] & jnp.all(residuals <= allowance)
    matvecs = k * (1 + plan.recheck) + (
        jnp.int32(len(right)) if plan.formed else 2 * squared.matvecs
    )

    dropped = None
    if squared.dropped is not None and plan.refinement is None:  # both routes find every value
        dropped = root(squared.dropped[0]), squared.dropped[1]

    def refine() -> Pairs:
        if plan.refinement is None:
            better = solve_by_range(problem)
        else:
            start = jnp.where(resolved, right, 0)
            better = solve_krylov(dataclasses.replace(problem, start=start), plan.refinement)
        return better._replace(matvecs=better.matvecs + matvecs, dropped=dropped and better.dropped)

    # `left` stays out of the branch, so that it is never computed unless it is used.
    quick = Pairs(values, right, jnp.zeros_like(left), residuals, trusted, norm, matvecs, dropped)
    refined = problem.usable & squared.converged & ~trusted
    pairs = when(refined, refine, quick)
    assert pairs.left is not None
    return pairs._replace(
        left=jnp.where(refined, pairs.left, left), gram=None if gram is None else (gram, trusted)
    )
