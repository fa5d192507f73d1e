"""The verifier of `eig`. A small residual makes a value accurate only with a small condition.

That is the length of the left vector w with wᴴ v = 1. For an invariant subspace A Q = Q T, with y a
left vector of T and P = I − Q Qᴴ, it is w = Q y + z, where (λ̄ − P Aᴴ) z = P Aᴴ Q y.
"""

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
from jaxdecomp._problems.general import ILL_CONDITIONED, Found, General, value_errors
from jaxdecomp._problems.records import Pairs
from jaxdecomp._rounding import CROWDED, MAX_FLOOR, is_steep

# A left vector will do once its residual is within the first share of its value's distance from the
# dropped ones, and the second of what it was.
_OF_GAP, _REDUCTION = 0.03, 3e-3


def _by_solve(problem: General, right: Found) -> Solution:
    """The left vectors. Its short recurrences are quick, but may stall far from a normal matrix."""
    (every, vectors, basis, norm, *_), k = right, problem.k
    allowed = problem.allowed(every[:k], norm)
    a, distances = widened(problem.operator, basis.dtype), xp.abs(every[k:, None] - every[:k])
    (gaps,) = reduce_columns(maxima=[-xp.where(distances <= 2 * allowed, norm, distances)])
    partners = adjoint(inverse(inner(basis, vectors)))
    lengths = column_lengths(partners)  # Inf or NaN at a defective value
    inside = matmul(basis, finite(partners / lengths))
    rhs = xp.where(right.converged, project_out(basis, a.rmatmul(inside)), 0)
    size = column_lengths(rhs)
    tol = xp.maximum(xp.minimum(-_OF_GAP * gaps, _REDUCTION * size), allowed) * reciprocal(size)

    def shifted(block: Array) -> Array:
        return block * every[:k].conj() - project_out(basis, a.rmatmul(block))

    shadow = project_out(basis, random_block(problem.settings.seed(7), (len(rhs), k), rhs.dtype))
    outside = bicgstab(shifted, rhs, shadow, tol, step_limit(len(basis)))
    return outside._replace(solution=(inside + outside.solution) * lengths)


def conditioned(problem: General, right: Found, transposed: Found | None) -> Pairs:
    """The pairs. Their left vectors are solved for, unless a run on Aᵀ has found their span."""
    if transposed is None:
        left, solved, steps = _by_solve(problem, right)
        matvecs = (1 + 4 * steps) * problem.k
    else:
        span, solved, matvecs = transposed.basis.conj(), transposed.converged, transposed.matvecs
        left = matmul(span, adjoint(inverse(inner(span, right.vectors))))
    right = right._replace(
        converged=right.converged & everywhere(xp.atleast_1d(solved)),
        matvecs=right.matvecs + matvecs,
    )
    return verified(*problem.untransformed(right, left))


def verified(problem: General, right: Found, left: Array) -> Pairs:
    """On A and B themselves, given `left` vectors with wᴴ B v = 1."""
    (every, vectors, basis, norm, *_), k, eps = right, problem.k, problem.flat_rounding().eps
    # With random factors, a row's terms do not cancel, and show what rounding them does.
    noise = random_block(problem.settings.seed(7), (len(basis), k), basis.dtype) * len(basis) ** 0.5
    values, both = every[:k], xp.hstack([vectors, vectors * noise])
    (images, terms), (duals, mass_terms) = (
        xp.split(x, 2, axis=1) for x in (problem.images((both,))[0], problem.weighted(both))
    )
    misfits, terms = xp.abs(images - duals * values), xp.abs(terms)
    residuals = column_lengths(misfits)
    is_factored = problem.mass is not None or problem.sigma is not None
    masses, size = xp.ones_like(residuals), norm + 0 * residuals
    if problem.mass is not None:
        masses, size = column_lengths(duals), norm + xp.abs(values) * right.mass_norm
        terms += xp.abs(mass_terms * values)
    norm = norm / right.mass_norm
    allowed = problem.allowed(values, norm)
    if is_factored:
        allowed = problem.tolerances(values, xp.inf) * masses + MAX_FLOOR * eps * size
    met = right.converged & everywhere(residuals <= allowed)
    conditions = column_lengths(left) * masses
    conditions = xp.where(xp.isnan(conditions), xp.inf, xp.maximum(conditions, 1))
    felt, unsolved = reduce_columns([xp.abs(left) * x for x in (terms, misfits)])
    felt = xp.fmin(3 * felt + xp.abs(values), conditions / masses * size)
    bounds = conditions / masses * residuals
    # After a solve the vectors are right entry by entry, so the units of the rows cost nothing.
    bounds = (xp.fmin(3 * unsolved, bounds) if is_factored else bounds) + eps * felt
    blame = xp.fmin(conditions, felt / norm) if is_factored else conditions
    errors, has_digit = value_errors(values, bounds, blame, norm, problem.validation.eps)
    # A cluster that goes on past the cut may be a Jordan block, of up to n times these errors.
    (nearest,) = reduce_columns(maxima=[-xp.abs(every[k:, None] - values)])
    harmless = xp.maximum(xp.abs(values) / 10, problem.validation.eps**0.5 * norm) / len(basis)
    has_digit &= (conditions < ILL_CONDITIONED) | (
        errors < xp.maximum(-nearest / (2 * CROWDED), harmless)
    )
    # The entries of a graded matrix may fix its small values far better.
    is_rough = 100 * errors > xp.abs(values)
    if is_factored:  # but not if rounding them is what causes the error
        is_rough &= unsolved > eps * felt
    softest = problem.softest_row(met & ~everywhere(~is_rough)) / right.mass_norm
    has_digit &= ~(is_rough & (softest > 0) & is_steep(norm, softest) & (100 * errors > softest))
    return Pairs(
        values,
        (vectors, basis),
        residuals,
        errors,
        next_value=every[k],
        width=norm,
        rounding=problem.flat_rounding(norm),
        converged=met & everywhere(has_digit),
        matvecs=right.matvecs + 2 * k,
        restarts=right.restarts,
        conditions=conditions,
    )
