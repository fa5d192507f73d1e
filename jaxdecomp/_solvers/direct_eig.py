"""The direct solver for a matrix that is not Hermitian: the library's QR algorithm.

To first order, a value with unit vectors v and w is off by wᴴ E v / wᴴ v for a change E. The bound
on that goes entry by entry, so that units cost nothing.
"""

from functools import partial

from jax import Array

from jaxdecomp._backend import repeat, select, when, xp
from jaxdecomp._linalg.dense import direct_floor
from jaxdecomp._linalg.general import full_eig, invariant_basis, inverse, untied
from jaxdecomp._linalg.products import (
    adjoint,
    column_lengths,
    column_squares,
    column_sums,
    everywhere,
    inner,
    largest,
    matmul,
    reduce_columns,
)
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._operators.views import in_parts
from jaxdecomp._problems.general import Found, General, value_errors
from jaxdecomp._problems.records import Pairs
from jaxdecomp._problems.transformed import Transformed
from jaxdecomp._rounding import FLOOR
from jaxdecomp._solvers.conditions import verified

Triple = tuple[Array, Array, Array]  # values, left vectors and right vectors


def _residuals(matrix: Array, values: Array, vectors: Array) -> Array:
    return in_parts(partial(matmul, matrix), matrix.dtype, vectors) - vectors * values


def _is_accurate(problem: General, values: Array, residuals: Array, norm: Array) -> Array:
    floor = direct_floor(len(residuals)) * problem.flat_rounding().eps * norm
    return column_lengths(residuals) <= problem.tolerances(values, xp.inf) + 4 * floor


def _decomposed(problem: General, matrix: Array, norm: Array) -> Triple:
    """In order. Where the library's balancing spoils a wanted vector, it runs again without."""
    n, k, dtype = len(matrix), problem.k, xp.promote_types(matrix.dtype, xp.complex64)

    def attempt(state: tuple[Triple, Array, Array]) -> tuple[Triple, Array, Array]:
        old, is_open, tries = state
        values, left, right = full_eig(matrix, True, xp.full(n, is_open & (tries > 0)))
        order = problem.order(values, xp.ones(n, bool))
        found = values[order], left[:, order], right[:, order]
        residuals = _residuals(matrix, found[0][:k], found[2][:, :k])
        is_spoiled = ~everywhere(_is_accurate(problem, found[0][:k], residuals, norm))
        return select(is_open, found, old), problem.usable & is_open & is_spoiled, tries + 1

    blank = xp.zeros(n, dtype), xp.zeros((n, n), dtype), xp.zeros((n, n), dtype)
    return repeat(lambda x: x[1] & (x[2] < 2), attempt, (blank, xp.bool_(True), xp.int32(0)))[0]


def _with_ties_apart(problem: General, matrix: Array, found: Triple) -> Triple:
    """The wanted vectors of a repeated value are orthonormal, with left vectors to match."""
    (values, left, right), k = found, problem.k
    felt = xp.abs(values[:k]) + column_lengths(matmul(xp.abs(matrix), xp.abs(right[:, :k])))
    apart, tied = untied(
        matrix, values[:k], right[:, :k], FLOOR**2 * problem.flat_rounding().eps * felt
    )
    is_alone = xp.sum(tied, axis=0) == 1

    def paired() -> Array:
        overlaps = xp.where(tied, inner(left[:, :k], apart), 0)
        overlaps = xp.where(xp.diag(is_alone), 1, overlaps)
        partners = matmul(left[:, :k], adjoint(inverse(overlaps)))
        lengths = column_lengths(partners)
        return xp.where(xp.isfinite(lengths), partners / lengths, left[:, :k])

    partners = when(~everywhere(is_alone), paired, left[:, :k])
    return values, xp.hstack([partners, left[:, k:]]), xp.hstack([apart, right[:, k:]])


def direct_eig(problem: General) -> Pairs:
    pairs, left = _with_left_vectors(problem)
    if not isinstance(problem, Transformed):
        return pairs
    beyond = xp.full_like(pairs.next_value, xp.inf if problem.sigma is None else 0)
    values = xp.append(pairs.values, xp.where(xp.isnan(pairs.next_value), beyond, pairs.next_value))
    right = Found(
        values,
        pairs.vectors[0],
        pairs.vectors[1],
        pairs.width,
        pairs.converged,
        pairs.matvecs,
        pairs.restarts,
    )
    return verified(*problem.untransformed(right, left))


def _with_left_vectors(problem: General) -> tuple[Pairs, Array]:
    matrix, k, eps = (
        problem.operator.entries().astype(problem.dtype),
        problem.k,
        problem.flat_rounding().eps,
    )
    n, norm = len(matrix), xp.sqrt(largest(column_squares(matrix)))
    values, left, right = _with_ties_apart(problem, matrix, _decomposed(problem, matrix, norm))
    residuals, overlaps = _residuals(matrix, values, right), column_sums(left.conj() * right)
    # A first-order bound holds only if each vector is right where the other is large.
    pulled = in_parts(partial(inner, matrix), matrix.dtype, left) - left * values.conj()
    sizes = xp.abs(left), xp.abs(right)
    felt, unsolved = reduce_columns(
        (
            sizes[0] * matmul(xp.abs(matrix), sizes[1]),
            sizes[0] * xp.abs(residuals) + sizes[1] * xp.abs(pulled),
        ),
        joint=True,
    )
    felt = xp.minimum(felt, norm)
    bounds, felt = (
        xp.where(overlaps == 0, xp.inf, x / xp.abs(overlaps)) for x in (eps * felt + unsolved, felt)
    )
    gaps, is_entry = reduce_columns(
        maxima=(
            xp.where(xp.eye(n, dtype=bool), -xp.inf, -xp.abs(values - values[:, None])),
            xp.diagonal(matrix)[:, None] == values,
        ),
        joint=True,
    )
    # The library reads these off the triangular part of the matrix.
    bounds = xp.where(is_entry > 0, xp.minimum(bounds, eps * xp.abs(values)), bounds)
    errors, has_digit = value_errors(
        values, bounds, felt * reciprocal(norm), norm, problem.validation.eps
    )
    is_sound = has_digit & _is_accurate(problem, values, residuals, norm)
    # It errs by eps·‖A‖. A Rayleigh quotient mends the small values.
    mends = (16 * bounds < -gaps) & (bounds > eps * xp.abs(values))
    values += xp.where(mends, column_sums(left.conj() * residuals) * reciprocal(overlaps), 0)

    order = problem.order(values, every := xp.ones(n, bool))
    values, right, kept = values[order], right[:, order], order[:k]
    converged, basis = problem.usable & everywhere(is_sound[kept]), xp.eye(k, dtype=right.dtype)
    if k < n:
        floor = xp.where(converged, direct_floor(n) * eps / epsilon(matrix.dtype), xp.inf)
        basis = invariant_basis(
            matrix.astype(right.dtype), every, problem.order, (values, right), k, floor
        )
    pairs = Pairs(
        values[:k],
        (right[:, :k], basis),
        column_lengths(residuals)[kept],
        errors[kept],
        next_value=values[k] if k < n else xp.full_like(values[0], xp.nan),
        width=norm,
        rounding=problem.flat_rounding(norm),
        converged=converged,
        matvecs=xp.int32(n),
        restarts=xp.int32(0),
        conditions=1 / xp.abs(overlaps[kept]),
    )
    return pairs, left[:, kept] / overlaps[kept].conj()
