"""The derivative of Q in A = Q H, for an A that is not wide. With C = Qᴴ dA,

    dQ = Q X + (dA − Q C) H⁺        H X + X H = C − Cᴴ

In the eigenvectors of H, both solves only divide by sums of its values.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.control import when
from jaxdecomp._jax.rules import Along, of_inverse, unchanged, with_tangent
from jaxdecomp._kernels.products import adjoint, fused_matmul, hermitian_part, inner, matmul
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._problems.base import hermitian_solve
from jaxdecomp._rounding import CROWDED, Sides


class Factors(NamedTuple):
    orthonormal: Array  # Q
    vectors: Array  # of H
    values: Array  # of H; zero along null directions. For a rotation the last may be negative.
    errors: Array


@with_tangent(of_inverse)
def _inverse(stretch: Array, factors: Factors) -> Array:
    return fused_matmul(factors.vectors * reciprocal(factors.values), adjoint(factors.vectors))


def _apply(point: tuple[Array, Factors], x: Sides) -> Sides:
    return (matmul(point[0], x[0]) + matmul(x[0], point[0]),)


def _solve(point: tuple[Array, Factors], rhs: Sides) -> Sides:
    _, vectors, values, errors = point[1]
    sums = values + values[:, None]
    # Where a sum is zero, the nearest factor is not unique.
    apart = jnp.abs(sums) > CROWDED * jnp.where(
        values * values[:, None] < 0, errors + errors[:, None], 0
    )
    core = fused_matmul(adjoint(vectors), fused_matmul(rhs[0], vectors)) * reciprocal(sums, apart)
    return (fused_matmul(fused_matmul(vectors, core), adjoint(vectors)),)


Point = tuple[Array, Array, Factors]  # Q and A first


def _formula(
    proper: bool, times: Callable[[Array, Array], Array], point: Point, change: Array
) -> Array:
    q, matrix, factors = point
    is_tall, stretch = q.shape[0] > q.shape[1], hermitian_part(inner(q, matrix))
    inside = inner(q, change) if is_tall else times(adjoint(q), change)
    (turn,) = hermitian_solve(_apply, _solve, (stretch, factors), (inside - adjoint(inside),))
    if is_tall:
        inverse = _inverse(stretch, factors)
        return times(q, turn - times(inside, inverse)) + times(change, inverse)
    if proper:
        return times(q, turn)

    # A square Q leaves nothing outside, except at a lower rank. H⁺ would magnify the rounding.
    def outside() -> Array:
        return times(change - times(q, inside), _inverse(stretch, factors))

    return times(q, turn) + when(jnp.any(factors.values == 0), outside, jnp.zeros_like(change))


def differentiable(matrix: Array, factors: Factors, proper: bool) -> Array:
    """`factors.orthonormal`, as a function of the `matrix`.

    Q is the gradient of Σ σ, so its derivative is a Hessian, and is its own adjoint.
    """
    slope: Callable[[Point, Array], Array] = with_tangent(
        lambda along, *_: along(partial(_formula, proper, matmul)),
        transpose=lambda point, cotangent: slope(point, cotangent.conj()).conj(),
    )(partial(_formula, proper, fused_matmul))

    def tangent(along: Along, q: Array, matrix: Array, factors: Factors) -> Array:
        return slope((q, matrix, factors), unchanged(along))

    return with_tangent(tangent)(lambda _, factors: factors.orthonormal)(matrix, factors)
