"""The polar factor, from all triplets."""

from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._linalg.dense import dense_svd
from jaxdecomp._linalg.determinant import orientation
from jaxdecomp._linalg.products import adjoint, fused_matmul, largest
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.polar import Factors
from jaxdecomp._rounding import NULL


def polar_factors(proper: bool, problem: Problem) -> tuple[Factors, Array]:
    """The factors of the problem's operator, and whether they are accurate."""
    tol = problem.settings.tol
    found = dense_svd(problem.operator.entries(), tol, problem.validation.eps, problem.usable)
    (right, left), values = found.vectors, found.values
    errors = problem.errors(values, found.sizes)
    resolved = values > NULL * errors
    signs = resolved.astype(values.dtype)
    if proper:
        least = xp.where(
            values == -largest(-values), xp.arange(len(values), dtype=values.dtype), -1
        )
        signs = xp.where(
            least == largest(least), orientation(fused_matmul(left, adjoint(right))), 1
        )
    factor = fused_matmul(left, signs[:, None] * adjoint(right))
    factors = Factors(factor, left * signs, right, xp.where(resolved, signs * values, 0), errors)
    return factors, ~found.rough
