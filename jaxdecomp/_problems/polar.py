"""The derivative of Q in A = Q H, for an A that is not wide. With C = Qᴴ dA,

    dQ = Q X + (dA − Q C) H⁺        H X + X H = C − Cᴴ

In the eigenvectors of H, both solves only divide by sums of its values.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.rules import Along, unchanged, with_tangent
from jaxdecomp._kernels.products import adjoint, hermitian_part, inner, matmul
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._problems.base import hermitian_solve
from jaxdecomp._rounding import CROWDED, Sides


class Factors(NamedTuple):
    orthonormal: Array  # Q
    vectors: Array  # of H
    values: Array  # of H; zero along null directions. For a rotation the last may be negative.
    errors: Array


def _between(vectors: Array, middle: Array) -> Array:
    return matmul(matmul(vectors, middle), adjoint(vectors))


def _inverse_tangent(along: Along, inverse: Array, *_: Array) -> Array:
    return -matmul(inverse, matmul(unchanged(along), inverse))


@with_tangent(_inverse_tangent)
def _inverse(stretch: Array, factors: Factors) -> Array:
    return matmul(factors.vectors * reciprocal(factors.values), adjoint(factors.vectors))


def _apply(point: tuple[Array, Factors], x: Sides) -> Sides:
    return (matmul(point[0], x[0]) + matmul(x[0], point[0]),)


def _solve(point: tuple[Array, Factors], rhs: Sides) -> Sides:
    _, vectors, values, errors = point[1]
    sums = values + values[:, None]
    # Where a sum is zero, the nearest factor is not unique.
    apart = jnp.abs(sums) > CROWDED * jnp.where(
        values * values[:, None] < 0, errors + errors[:, None], 0
    )
    return (_between(vectors, inner(vectors, matmul(rhs[0], vectors)) * reciprocal(sums, apart)),)


def differentiable(matrix: Array, factors: Factors, proper: bool) -> Array:
    """`factors.orthonormal`, as a function of the `matrix`."""

    def tangent(along: Along, q: Array, matrix: Array, factors: Factors) -> Array:
        change, stretch = unchanged(along), hermitian_part(inner(q, matrix))
        inside = inner(q, change)
        (turn,) = hermitian_solve(_apply, _solve, (stretch, factors), (inside - adjoint(inside),))
        if proper:
            return matmul(q, turn)
        inverse = _inverse(stretch, factors)
        if q.shape[0] > q.shape[1]:
            return matmul(q, turn - matmul(inside, inverse)) + matmul(change, inverse)
        # A square Q leaves nothing outside, except at a lower rank. H⁺ would magnify the rounding.
        outside = jnp.any(factors.values == 0) * matmul(change - matmul(q, inside), inverse)
        return matmul(q, turn) + outside

    return with_tangent(tangent)(lambda _, factors: factors.orthonormal)(matrix, factors)
