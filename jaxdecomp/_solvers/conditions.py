"""The verifier of `eig`. A small residual makes a value accurate only with a small condition.

That is the length of the left vector w with wᴴ v = 1. For an invariant subspace A Q = Q T, with y a
left vector of T and P = I − Q Qᴴ, it is w = Q y + z, where (λ̄ − P Aᴴ) z = P Aᴴ Q y.
"""

from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._linalg.bicgstab import Solution, bicgstab, step_limit
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.general import inverse
from jaxdecomp._linalg.products import (
    adjoint,
    column_lengths,
    everywhere,
    inner,
    matmul,
    project_out,
    reduce_columns,
)
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.base import Pairs
from jaxdecomp._problems.general import ILL_CONDITIONED, General, value_errors
from jaxdecomp._rounding import CROWDED, is_steep

# A left vector will do once its residual is within the first share of its value's distance from the
# dropped ones, and the second of what it was.
_OF_GAP, _REDUCTION = 0.03, 3e-3


class Found(NamedTuple):
    """What a run of Arnoldi's method gives."""

    values: Array  # more than k
    vectors: Array
    basis: Array  # Q
    norm: Array
    converged: Array
    matvecs: Array
    restarts: Array


def _by_solve(problem: General, right: Found, allowed: Array, needed: Array) -> Solution:
    """The left vectors. Its short recurrences are quick, but may stall far from a normal matrix."""
    (every, vectors, basis, norm, *_), k = right, problem.k
    a, distances = widened(problem.operator, basis.dtype), xp.abs(every[k:, None] - every[:k])
    (gaps,) = reduce_columns(maxima=[-xp.where(distances <= 2 * allowed, norm, distances)])
    partners = adjoint(inverse(inner(basis, vectors)))
    lengths = column_lengths(partners)  # Inf or NaN at a defective value
    inside = matmul(basis, finite(partners / lengths))
    rhs = xp.where(needed, project_out(basis, a.rmatmul(inside)), 0)
    size = column_lengths(rhs)
    tol = xp.maximum(xp.minimum(-_OF_GAP * gaps, _REDUCTION * size), allowed) * reciprocal(size)

    def shifted(block: Array) -> Array:
        return block * every[:k].conj() - project_out(basis, a.rmatmul(block))

    shadow = project_out(basis, random_block(problem.settings.seed(7), (len(rhs), k), rhs.dtype))
    outside = bicgstab(shifted, rhs, shadow, tol, step_limit(len(basis)))
    return outside._replace(solution=(inside + outside.solution) * lengths)


def conditioned(problem: General, right: Found, transposed: Found | None) -> Pairs:
    """The pairs. Their left vectors are solved for, unless a run on Aᵀ has found their span."""
    (every, vectors, basis, norm, *_), k = right, problem.k
    values, a = every[:k], widened(problem.operator, vectors.dtype)
    # With random factors, a row's terms do not cancel, and show what rounding them does.
    noise = random_block(problem.settings.seed(7), (len(basis), k), basis.dtype) * len(basis) ** 0.5
    images, terms = xp.split(a.matmul(xp.hstack([vectors, vectors * noise])), 2, axis=1)
    residuals = column_lengths(images - vectors * values)
    allowed = problem.allowed(values, norm)
    met = right.converged & everywhere(residuals <= allowed)
    if transposed is None:
        left, solved, steps = _by_solve(problem, right, allowed, met)
        matvecs = (1 + 4 * steps) * k
    else:
        span, solved, matvecs = transposed.basis.conj(), transposed.converged, transposed.matvecs
        left = matmul(span, adjoint(inverse(inner(span, vectors))))
    conditions = column_lengths(left)
    conditions = xp.where(xp.isnan(conditions), xp.inf, xp.maximum(conditions, 1))
    (felt,) = reduce_columns([xp.abs(left) * xp.abs(terms)])
    felt = xp.fmin(3 * felt + xp.abs(values), conditions * norm)
    bounds = conditions * residuals + problem.flat_rounding().eps * felt
    errors, has_digit = value_errors(values, bounds, conditions, norm, problem.validation.eps)
    # A cluster that goes on past the cut may be a Jordan block, of up to n times these bounds.
    (nearest,) = reduce_columns(maxima=[-xp.abs(every[k:, None] - values)])
    harmless = xp.maximum(xp.abs(values) / 10, problem.validation.eps**0.5 * norm) / len(basis)
    has_digit &= (conditions < ILL_CONDITIONED) | (
        bounds < xp.maximum(-nearest / (2 * CROWDED), harmless)
    )
    # The entries of a graded matrix may fix its small values far better.
    is_rough = 100 * errors > xp.abs(values)
    softest = problem.softest_row(met & ~everywhere(~is_rough))
    has_digit &= ~(is_rough & (softest > 0) & is_steep(norm, softest) & (100 * errors > softest))
    return Pairs(
        values,
        (vectors, basis),
        residuals,
        errors,
        next_value=every[k],
        width=norm,
        rounding=problem.flat_rounding(norm),
        converged=met & everywhere(solved & has_digit),
        matvecs=right.matvecs + 2 * k + matvecs,
        restarts=right.restarts,
        conditions=conditions,
    )
